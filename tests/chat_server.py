"""A local server that speaks the chat completions API, with faults to order."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789abcdef"
MODELS = ("big", "wise")
ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatServer(ThreadingHTTPServer):
    """`answer(body)` gives a reply's text or its message. Each of `faults` spoils one request, in turn."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.path, self.answer = "/v1/chat/completions", lambda body: "Hello."
        self.faults, self.requests = [], []
        self.delay = self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


def check(body):
    """Raise unless `body` names a model and holds a conversation in which each tool call has its result."""
    if not (isinstance(body["model"], str) and body["messages"]):
        raise ValueError("a request needs a model and messages")
    unanswered = set()
    for message in body["messages"]:
        if message["role"] not in ROLES:
            raise ValueError(f"there is no role {message['role']}")
        if not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
            raise ValueError("a message needs content")
        if message["role"] == "tool":
            unanswered.remove(message["tool_call_id"])
        elif unanswered:
            break
        for call in message.get("tool_calls") or ():
            if not isinstance(call["function"]["arguments"], str):
                raise ValueError("a call's arguments are a string")
            unanswered.add(call["id"])
    if unanswered:
        raise ValueError(f"the calls {unanswered} have no results")


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != self.server.path or self.command != "POST":
            status = 405 if self.path == self.server.path else 404
            return self.send(status, {"error": {"message": f"Invalid URL ({self.command} {self.path})"}})
        try:
            check(body := json.loads(data))
        except (ValueError, LookupError, TypeError) as error:
            return self.send(400, {"error": {"message": f"Invalid request: {error!r}"}})
        if body["model"] not in MODELS:
            return self.send(404, {"error": {"message": f"No model {body['model']}", "code": "model_not_found"}})
        return self.complete(body)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def complete(self, body):
        server = self.server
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
