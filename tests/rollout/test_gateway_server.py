"""The gateway as an HTTP server: keys, limits, clients that leave, and many at once."""

import asyncio
import json
import logging
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from gateway_clients import CLIENTS, KEY, Chat, Messages, Script

from grpoctl.core.errors import UsageError
from grpoctl.core.hosting import _listener
from grpoctl.rollout.gateway.app import MAX_BODY_BYTES
from grpoctl.rollout.gateway.request import ChatReply, Delta, Refused
from grpoctl.rollout.gateway.server import listening

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5}
PATIENCE = 30

each_client = pytest.mark.parametrize("client", CLIENTS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server():
    script = Script()
    with (
        listening(script.authorise, models=["org/tides", "tides@0"], local_only=True) as script.url,
        httpx.Client(base_url=script.url, headers={"x-api-key": KEY}, trust_env=False, timeout=PATIENCE) as script.http,
    ):
        yield script


@pytest.fixture
def script(server):
    server.turns, server.requests = [], []
    return server


@contextmanager
def posting(url, body=b"", framing=None):
    """A connection on which a request has been sent, or only begun."""
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), PATIENCE) as connection:
        framing = framing or f"content-length: {len(body)}"
        head = f"POST {Chat.path} HTTP/1.1\r\nhost: localhost\r\nx-api-key: {KEY}\r\n{framing}\r\n\r\n"
        connection.sendall(head.encode() + body)
        yield connection


@each_client
@streamed_or_not
def test_an_unknown_key_gets_401(script, client, stream):
    with pytest.raises(client.sdk.AuthenticationError, match="unknown or spent"):
        client(script.url, key="another").say("?").ask(stream)
    assert httpx.post(script.url + client.path, json=HELLO, trust_env=False).status_code == 401
    assert not script.requests


@each_client
def test_models_are_listed_for_a_key(script, client):
    models = client(script.url).api.models
    assert [model.id for model in models.list()] == ["org/tides", "tides@0"]
    assert models.retrieve("org/tides").id == "org/tides"
    with pytest.raises(client.sdk.NotFoundError):
        models.retrieve("other")
    with pytest.raises(client.sdk.AuthenticationError):
        client(script.url, key="another").api.models.list()


def test_another_path_is_told_what_is_served(script):
    with pytest.raises(Messages.sdk.NotFoundError, match="POST /v1/messages and GET /v1/models") as raised:
        Messages(script.url).api.messages.count_tokens(model="m", messages=HELLO["messages"])
    assert raised.value.body["error"]["type"] == "not_found_error"
    for response, status in [(script.http.post("/chat/completions"), 404), (script.http.get(Chat.path), 405)]:
        assert response.status_code == status and f"POST {Chat.path}" in response.json()["error"]["message"]


@each_client
def test_a_malformed_body_gets_400(script, client):
    deep = b'{"metadata": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    for body in [b"", b"{", b"[]", b"\xff\xfe", b'{"model": "\\ud83c"}', deep]:
        response = script.http.post(client.path, content=body)
        assert response.status_code == 400 and "JSON" in response.json()["error"]["message"]


def test_a_body_that_is_too_large_gets_413_before_it_ends(script):
    with posting(script.url, framing=f"content-length: {MAX_BODY_BYTES + 1}") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    chunks = (b"100000\r\n" + b" " * 2**20 + b"\r\n") * (MAX_BODY_BYTES // 2**20 + 1)
    with posting(script.url, chunks, "transfer-encoding: chunked") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_an_sdk_reads_the_413_and_a_body_at_the_limit_is_taken(script):
    with pytest.raises(Messages.sdk.APIStatusError, match="16 MiB"):
        Messages(script.url).say("a" * 2 * MAX_BODY_BYTES).ask()
    script.turns = [[ChatReply("Read.")]]
    assert script.http.post(Chat.path, content=json.dumps(HELLO).ljust(MAX_BODY_BYTES)).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://page.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost.page.example:80"}, 403),
        ({"host": "127.0.0.1.page.example"}, 403),
        ({"host": "[::1]:8000", "origin": "http://localhost:3000"}, 200),
    ],
)
def test_a_local_server_refuses_web_pages(script, headers, status):
    script.turns = [[ChatReply("Hi")]]
    assert script.http.post(Chat.path, json=HELLO, headers=headers).status_code == status
    assert script.http.get("/v1/models", headers=headers).status_code == status


@each_client
def test_a_retry_is_marked(script, client):
    script.turns = [[Refused("Not yet.", 503)], [ChatReply("Now.")]]
    assert client(script.url, max_retries=1).say("?").ask().text == "Now."
    assert [request.retry for request in script.requests] == [False, True]


@each_client
@streamed_or_not
def test_an_exception_is_a_500_and_no_key_is_logged(script, client, stream, caplog):
    caplog.set_level(logging.DEBUG, "uvicorn")
    script.turns = [[KeyError(KEY)]]
    with pytest.raises(client.sdk.InternalServerError, match="KeyError") as raised:
        client(script.url).say("?").ask(stream)
    assert "Traceback" in caplog.text and KEY not in caplog.text + str(raised.value)


def test_a_cancelled_responder_is_an_error_and_not_silence(script):
    script.turns = [[asyncio.CancelledError()]]
    assert script.http.post(Chat.path, json=HELLO).status_code == 503


def waiting(log, *first):
    """An `authorise` whose responders never finish."""

    async def respond(request):
        try:
            for item in first:
                yield item
            log.put("waiting")
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            log.put("closed")

    return lambda key: respond


@pytest.mark.parametrize(("stream", "first"), [(False, [Delta("Half")]), (True, []), (True, [Delta("Half")])])
def test_a_client_that_leaves_closes_its_responder(stream, first, caplog):
    log = queue.Queue()
    with listening(waiting(log, *first)) as url:
        with posting(url, json.dumps(HELLO | {"stream": stream}).encode()) as connection:
            assert log.get(timeout=PATIENCE) == "waiting"
            while stream and first and b"Half" not in connection.recv(9999):  # A delta is sent as it comes.
                pass
        assert log.get(timeout=PATIENCE) == "closed"
        with posting(url, b"{", "content-length: 99"):
            pass
    assert not caplog.text


def test_leaving_the_context_ends_what_is_waiting_and_frees_the_port(caplog):
    log = queue.Queue()
    with ThreadPoolExecutor() as pool:
        with listening(waiting(log)) as url:
            asked = pool.submit(Chat(url).say("?").ask)
            assert log.get(timeout=PATIENCE) == "waiting"
        assert log.get_nowait() == "closed"
        assert isinstance(asked.exception(), Chat.sdk.APIConnectionError)
    with listening(waiting(log), port=httpx.URL(url).port) as again:
        assert again == url
    assert not caplog.text


@streamed_or_not
def test_a_responder_runs_on_once_its_reply_is_delivered(stream):
    delivered = threading.Event()

    async def respond(request):
        yield ChatReply("Hi")
        await asyncio.sleep(0.05)  # By now the client has hung up.
        delivered.set()

    with listening(lambda key: respond) as url:
        assert Chat(url).say("?").ask(stream).text == "Hi"
        assert delivered.wait(PATIENCE)


def test_256_clients_wait_at_once_and_each_gets_its_own_reply():
    everyone = asyncio.Barrier(256)

    def authorise(key):
        async def respond(request):
            assert not request.retry
            await everyone.wait()
            yield ChatReply(f"{key} {len(request.messages)}")

        return respond

    def play(number):
        agent = agents[number]
        return [agent.say("?").ask(stream).text for stream in (False, True)]

    with listening(authorise) as url, ThreadPoolExecutor(256) as pool:
        agents = [CLIENTS[number % 3](url, key=f"key{number}") for number in range(256)]
        assert list(pool.map(play, range(256))) == [[f"key{n} 1", f"key{n} 3"] for n in range(256)]


def test_a_reply_leaves_no_connection_open(script):
    script.turns = [[ChatReply("Hi")]] * 2
    for stream in (False, True):
        with posting(script.url, json.dumps(HELLO | {"stream": stream}).encode()) as connection:
            assert b"Hi" in b"".join(iter(lambda connection=connection: connection.recv(9999), b""))


def test_no_client_is_invited_to_keep_a_connection(script):
    script.turns = [[Refused("No.")]]
    replies = [script.http.post(Chat.path, json=HELLO), script.http.get("/v1/models"), script.http.get("/other")]
    assert [reply.headers["connection"] for reply in replies] == ["close"] * 3


def test_connections_do_not_delay_small_writes():
    with _listener("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_port_that_cannot_be_had_is_a_usage_error(script):
    for port, cause in [(httpx.URL(script.url).port, "already in use"), (70_000, "65535")]:
        with pytest.raises(UsageError, match=f"port {port}: .*{cause}"), listening(script.authorise, port=port):
            pass
