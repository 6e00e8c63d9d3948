"""Files of the cache, which several runs may want at once."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path


def made_once(file: Path, make: Callable[[], str]) -> Path:
    """Write `make()` to the file unless it is there. A killed run leaves all of it or none."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not file.is_file():
            with file.with_suffix(".draft").open("w", encoding="utf-8") as draft:
                draft.write(make())
                draft.flush()
                os.fsync(draft.fileno())
            file.with_suffix(".draft").rename(file)
    return file
