"""Running the gateway on a thread of this process."""

import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import uvicorn

from ...core.errors import UsageError
from .app import gateway
from .request import Authorise

BACKLOG = 4096


@contextmanager
def listening(
    authorise: Authorise, host: str = "127.0.0.1", port: int = 0, models: Sequence[str] = (), local_only: bool = False
) -> Iterator[str]:
    """Serve every dialect, and give the base URL, without `/v1`. Port 0 is any free one.

    `local_only` refuses web pages, and is for a server that asks for no key.
    `authorise` and the responders run on the server's event loop, so they must not block.
    Leaving drops the clients that are still waiting, and closes their responders.
    """
    config = uvicorn.Config(
        gateway(authorise, models, local_only),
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
        thread = threading.Thread(target=server.run, args=([listener],), name="gateway", daemon=True)
        thread.start()
        try:
            yield url  # A client that comes before the thread is ready waits in the backlog.
        finally:
            server.should_exit = True
            thread.join()


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hang up first. Uvicorn would wait for replies that nothing is sampling any more."""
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
