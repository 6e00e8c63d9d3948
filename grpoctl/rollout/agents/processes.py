"""Finding and ending the processes that agents start. They inherit a mark in their environment.

Run as a script, this waits for the end of its stdin, and then ends those with the mark that it was given.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

MARK = "GRPOCTL_AGENT"


def kill(processes: Iterable[psutil.Process]) -> None:
    """End them with their descendants, and with the process group that any of them leads."""
    for process in processes:
        with suppress(psutil.Error):
            for member in (process, *process.children(recursive=True)):
                with suppress(psutil.Error):
                    member.kill()
            kill_group(process.pid)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_marked(mark: str, spared: Collection[psutil.Process] = ()) -> None:
    """End every process whose mark begins with `mark`. One that has left its parent and its session still has it."""
    seen = set(spared)
    while found := set(_marked(mark)) - seen:  # One may have forked meanwhile.
        kill(found)
        seen |= found


def _marked(mark: str) -> Iterator[psutil.Process]:
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).environ().get(MARK, "").startswith(mark):
                yield process


def started_by(thread: int | None) -> list[psutil.Process]:
    """The children of one of our threads, by its native id. Only Linux tells."""
    found = []
    with suppress(OSError):
        for pid in Path(f"/proc/self/task/{thread}/children").read_text().split():
            with suppress(psutil.Error):
                found.append(psutil.Process(int(pid)))
    return found


@contextmanager
def watchdog(mark: str) -> Iterator[None]:
    """Have the marked processes ended if this one is killed within the block."""
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-P", __file__, mark]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as process:
        try:
            yield
        finally:
            process.kill()


if __name__ == "__main__":
    sys.stdin.read()
    kill_marked(sys.argv[1])
