"""The sampler's own part, against a server that holds its replies back until it is told."""

import json
import threading
import time
from contextlib import closing, nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from grpoctl.rollout.samplers.sampler import Decoding, Request
from grpoctl.rollout.samplers.server_sampler import ServerSampler
from grpoctl.rollout.samplers.servers import Sglang

COUNT = 40


class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        ids = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input_ids"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"meta_info": {"output_token_logprobs": [[-1.0, ids[0]]]}}).encode())

    def log_message(self, *_):
        pass


class Waiting(HTTPServer):
    request_queue_size = 2 * COUNT


@pytest.fixture
def served():
    with Waiting(("127.0.0.1", 0), Echo) as http, closing(Sglang(f"http://127.0.0.1:{http.server_port}", 60)) as server:
        no_sync = SimpleNamespace(adapter=None, update=lambda *_: None)
        yield http, ServerSampler([server], no_sync, lambda: None, nullcontext, local=None)


def test_requests_take_no_threads_and_all_replies_that_have_come_are_handed_back_together(served):
    http, sampler = served
    requests = [Request(object(), [number], 1, 0, Decoding()) for number in range(COUNT)]
    with sampler.serving():
        threads = set(threading.enumerate())
        for request in requests:
            sampler.submit(request)
        assert set(threading.enumerate()) <= threads
        for _ in requests:
            http.handle_request()
        while sampler._ended.qsize() < COUNT:
            time.sleep(0.01)
        assert set(sampler.advance()) == set(requests)
    assert [request.ids for request in requests] == [[number] for number in range(COUNT)]


def test_a_pass_that_is_cut_short_hangs_up(served):
    http, sampler = served
    with sampler.serving():
        sampler.submit(Request(object(), [1], 1, 0, Decoding()))
        connection, _ = http.get_request()
    with connection:
        connection.settimeout(10)
        while connection.recv(4096):  # Times out if the line stays open.
            pass
    with sampler.serving():
        assert sampler.advance() == []
