"""Standard streams that survive being closed, so that `2>&-` or `| head` ends no run and fails no episode."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class _Output(io.FileIO):
    """A stream that drops what it cannot write, if the error is one of `tolerated`."""

    def __init__(self, descriptor: int, tolerated: type[OSError]) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._tolerated = tolerated

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except self._tolerated as error:
            if isinstance(error, BrokenPipeError):
                discard(self.fileno())  # For the sake of processes that are started from now on.
            return len(data)


def survive_closed_streams(results: bool = True) -> None:
    """Make this process survive closed streams. Where stdout carries `results`, a full disk is still an error."""
    # Else the next file that is opened would take a closed stream's number, and get what is printed.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = _reopened(sys.stdout, _Output(1, BrokenPipeError if results else OSError))
    sys.stderr = _reopened(sys.stderr, _Output(2, OSError))


@contextmanager
def descriptor_1_to_stderr() -> Iterator[None]:
    """Send to stderr what subprocesses and C code print, which `redirect_stdout` does not reach."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def discard(descriptor: int) -> None:
    """Point a descriptor at /dev/null."""
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


def _reopened(stream: Any, output: _Output) -> io.TextIOWrapper:
    return io.TextIOWrapper(output, getattr(stream, "encoding", None), "backslashreplace", write_through=True)
