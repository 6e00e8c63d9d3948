"""Running the gateway on a thread of this process."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from ...core.hosting import hosting
from .app import gateway
from .request import Authorise


def listening(
    authorise: Authorise, host: str = "127.0.0.1", port: int = 0, models: Sequence[str] = (), local_only: bool = False
) -> AbstractContextManager[str]:
    """Serve every dialect, and give the base URL, without `/v1`. Port 0 is any free one.

    `local_only` refuses web pages, and is for a server that asks for no key.
    `authorise` and the responders run on the server's event loop, so they must not block.
    Leaving drops the clients that are still waiting, and closes their responders.
    """
    return hosting(gateway(authorise, models, local_only), host, port)
