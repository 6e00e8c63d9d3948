"""Keeping a user's file from starting a run by being loaded, which would load it again, without end."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ...core.errors import UsageError

# In the environment, so that it also reaches a `grpoctl` command that the file runs. It holds the setter's process id.
VARIABLE = "GRPOCTL_LOADING"

_this_thread = threading.local()


class RunRequested(BaseException):
    """Ends the loading of a file at the line where it would start a run. `except Exception` lets it pass."""


@contextmanager
def loading() -> Iterator[None]:
    """Mark the loading of a user's file or module, during which no run may start."""
    nested, ours = getattr(_this_thread, "loading", False), VARIABLE not in os.environ
    _this_thread.loading = True
    os.environ.setdefault(VARIABLE, str(os.getpid()))
    try:
        yield
    finally:
        _this_thread.loading = nested
        if ours:
            del os.environ[VARIABLE]


def forbid_runs() -> None:
    """Refuse to start runs for the rest of this process, which only serves another's run."""
    os.environ[VARIABLE] = "worker"


def check_may_start() -> None:
    """Raise if a run, or anything else that loads users' files, must not start here."""
    if getattr(_this_thread, "loading", False):
        raise RunRequested
    if os.environ.get(VARIABLE) not in (None, str(os.getpid())):
        raise UsageError(
            "A reward, an environment or a policy cannot start a run. "
            'Put the line that does under `if __name__ == "__main__":`.'
        )
