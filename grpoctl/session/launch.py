"""What a process does first: joining those that `torchrun` or `accelerate launch` started, and importing the loader."""

import atexit
import os
import sys
from functools import cache
from typing import TYPE_CHECKING

from ..core.progress import log

if TYPE_CHECKING:
    from ..core.settings import Settings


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


def import_loader(settings: "Settings") -> None:
    """Import Unsloth, where it is the loader. It must come before whatever imports transformers, as users' code may."""
    if settings.model.loader == "unsloth" and not settings.rollout.policy:
        from ..models.unsloth_loader import import_unsloth

        import_unsloth()
