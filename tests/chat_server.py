"""A local server that speaks the chat completions API, with faults to order."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789abcdef"


class ChatServer(ThreadingHTTPServer):
    """`answer(body)` gives a reply's text or its message. Each of `faults` spoils one request, in turn."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer = lambda body: "Hello."
        self.faults, self.requests = [], []
        self.delay = self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body)
            fault = server.faults.pop(0) if server.faults else None
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        time.sleep(1.5 if fault == "slow" else server.delay)
        with server.lock:
            server.in_flight -= 1
        if self.headers["Authorization"] != f"Bearer {KEY}":
            fault = 401
        if isinstance(fault, int):  # Real servers quote the key too.
            self.send(fault, {"error": {"message": f"No, for {self.headers['Authorization']}"}})
        elif fault == "overflow":
            self.send(400, {"error": {"message": "Too long.", "code": "context_length_exceeded"}})
        elif fault == "empty":
            self.send(200, {"choices": []})
        else:
            answer = (fault if callable(fault) else server.answer)(body)
            message = {"role": "assistant", **({"content": answer} if isinstance(answer, str) else answer)}
            reason = "length" if fault == "length" else "stop"
            self.send(200, {"choices": [{"index": 0, "message": message, "finish_reason": reason}]})

    def send(self, status, value):
        data = json.dumps(value).encode()
        with suppress(OSError):  # The client has given up.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass
