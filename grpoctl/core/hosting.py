"""Running an HTTP application on a thread of this process."""

import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from .errors import UsageError

BACKLOG = 4096
LOOPBACK = re.compile(r"(\w+://)?(localhost|127(\.\d+){3}|\[::1])(:\d+)?", re.IGNORECASE)
"""A Host or an Origin that is this machine."""


@contextmanager
def hosting(app: ASGIApp, host: str, port: int) -> Iterator[str]:
    """Serve `app`, and give its URL. Port 0 is any free one. Leaving drops the clients that are still waiting."""
    config = uvicorn.Config(
        app,
        loop="asyncio",
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        backlog=BACKLOG,
        timeout_graceful_shutdown=5,
    )
    config.load()
    server = _Server(config)
    with _listener(host, port) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        try:
            yield url  # A client that comes before the thread is ready waits in the backlog.
        finally:
            server.should_exit = True
            thread.join()


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hang up first. Uvicorn would wait for replies that nothing is working on any more."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


def _listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0].rstrip(".")
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose a free port and an address of this machine."
        ) from error
    # Connections inherit this. Asyncio sets it only on sockets that it made, and without it each write may wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
