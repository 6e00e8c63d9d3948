"""Running under `torchrun` or `accelerate launch`, which start the same command in several processes."""

import atexit
import os
import sys
from functools import cache

from ..core.progress import log


def launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@cache
def take_part() -> None:
    """Join the other processes. Only the first returns: the others repeat its calls, in silence, until it ends."""
    if not launched():
        return
    from .replica import launched_replica

    replica = launched_replica()
    if int(os.environ.get("RANK", 0)) == 0:
        atexit.register(replica.dismiss)
        return
    log.disabled = True
    replica.follow()
    sys.exit(0)
