"""Talking to an OpenEnv server. Its HTTP /reset and /step make a new environment on each call, so episodes use /ws."""

import json
import math
import threading
import time
import urllib.request
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

POLL_SECONDS = 0.1
CLOSE_SECONDS = 1.0
MAX_BYTES = 2**26


class Refusal(Exception):
    """An error that the server sent."""

    def __init__(self, details: Mapping[str, Any]) -> None:
        super().__init__(f"{details.get('code')}: {details.get('message')}")
        self.code, self.details = details.get("code"), details


class Server:
    """What the episodes of one run know of their server, and their queue for it."""

    def __init__(self, url: str, timeout: float, patience: float) -> None:
        self.url, self.timeout, self._patience = url, timeout, patience
        self.first_observations: dict[int, str] = {}
        self._documents: dict[str, Any] = {}
        self._changed = threading.Condition()
        self._seated, self._seats = 0, math.inf
        self._playing = 0
        self._trouble_since: float | None = None

    def document(self, name: str) -> Any:
        if name not in self._documents:
            with urllib.request.urlopen(f"{self.url}/{name}", timeout=self.timeout) as response:
                self._documents[name] = json.loads(response.read(MAX_BYTES))
        return self._documents[name]

    def take_seat(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._seated < self._seats)
            self._seated += 1

    def leave_seat(self) -> None:
        with self._changed:
            self._seated -= 1
            self._changed.notify()

    def count_players(self, change: int) -> None:
        with self._changed:
            self._playing += change
            self._trouble_since = None

    def worth_waiting(self, seats: int | None) -> bool:
        """After a failure to connect. The patience is shared, or each queued episode would wait out a dead server."""
        with self._changed:
            self._seats = seats or self._seats
            if seats and self._playing:  # It is full of our own episodes, which will end.
                return True
            self._trouble_since = self._trouble_since or time.monotonic()
            return time.monotonic() - self._trouble_since < self._patience


class Session:
    """One connection, which is one environment on the server."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._held = ExitStack()
        self._closed = False

    def reset(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Waits while the server is full, and for a while if it is down."""
        while True:
            try:
                return self._begin(arguments)
            except Refusal as refusal:
                full = refusal.code == "CAPACITY_REACHED"
                if not (full and self._server.worth_waiting(refusal.details.get("max_sessions") or 1)):
                    raise
            except (ConnectionError, WebSocketException):
                if not self._server.worth_waiting(None):
                    raise
            time.sleep(POLL_SECONDS)

    def step(self, action: Mapping[str, Any]) -> dict[str, Any]:
        return self._ask("step", action)

    def close(self) -> None:
        self._closed = True
        self._held.close()

    def _begin(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        server = self._server
        with ExitStack() as held:
            server.take_seat()
            held.callback(server.leave_seat)
            self._give_up_if_closed()
            # No pings: a server that is busy with a step may not answer them.
            socket = connect(
                f"ws{server.url.removeprefix('http')}/ws",
                open_timeout=server.timeout,
                close_timeout=CLOSE_SECONDS,
                ping_interval=None,
                max_size=MAX_BYTES,
            )
            self._socket = held.enter_context(socket)
            held.callback(_say_goodbye, self._socket)
            answer = self._ask("reset", arguments)
            self._give_up_if_closed()
            server.count_players(+1)
            held.callback(server.count_players, -1)
            self._held = held.pop_all()
            return answer

    def _give_up_if_closed(self) -> None:
        if self._closed:
            raise RuntimeError("the episode was closed while it waited for the server")

    def _ask(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
        with suppress(ConnectionClosed):  # A full server says so and hangs up. Its words can still be read.
            self._socket.send(json.dumps({"type": kind, "data": data}))
        try:
            answer = json.loads(self._socket.recv(self._server.timeout))
        except TimeoutError:
            raise TimeoutError(f"no answer to {kind} within {self._server.timeout:g} s (--env-arg timeout)") from None
        except ConnectionClosed as error:
            raise ConnectionError(f"the OpenEnv server hung up during {kind}") from error
        if answer["type"] == "error":
            raise Refusal(answer["data"])
        return dict(answer["data"])


def _say_goodbye(socket: ClientConnection) -> None:
    """The server hangs up once it has freed the session. Only then is there room for the next."""
    with suppress(ConnectionClosed, TimeoutError):
        socket.send(json.dumps({"type": "close"}))
        socket.recv(CLOSE_SECONDS)
