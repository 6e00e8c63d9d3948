"""Serving the live page."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from ..core.hosting import hosting
from ..core.places import home_path
from ..core.progress import log
from ..display.console import saying
from ..registry.home import home_exists, open_home
from ..web.app import application


def ui(*, port: int = 8765) -> None:
    """Serve a read-only page over the registry to this machine, until Ctrl-C. Port 0 is any free one."""
    with nullcontext() if log.hasHandlers() else saying(), showing(port) as shown:
        log.info(f"The runs in {shown['home']} are at {shown['url']}")
        with suppress(KeyboardInterrupt):
            threading.Event().wait()


@contextmanager
def showing(port: int) -> Iterator[dict[str, str]]:
    """Serve the page for as long as a `with` block. A home that cannot be opened is refused first."""
    with open_home() if home_exists() else nullcontext():
        pass
    with hosting(application(), "127.0.0.1", port) as url:
        yield {"url": url, "home": str(home_path())}
