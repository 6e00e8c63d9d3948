"""The interface of every sandbox back end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self


@dataclass(frozen=True)
class Completed:
    """A command's end. `output` is stdout and stderr together; `truncated` says that it hit the cap."""

    status: int
    output: str
    timed_out: bool = False
    truncated: bool = False


class Process(Protocol):
    """A process that lives across turns and speaks in lines."""

    def ask(self, line: str, timeout: float) -> str | None:
        """Write a line to its stdin and read one from its stdout. None: it ended or ran out of time, and is dead."""

    def kill(self) -> None:
        """End it and all that it started."""


class Sandbox(Protocol):
    """A confined place with a writable `workdir`. Relative paths start there.

    What the code inside does wrong comes back as a result. A failure of the sandbox itself raises.
    """

    workdir: str
    python: str
    """The command that starts its Python."""

    def run(self, command: Sequence[str], timeout: float, env: Mapping[str, str] | None = None) -> Completed:
        """Run a command with an empty stdin. Nothing that it started outlives it."""

    def start(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> Process:
        """Start a process that stays. Its `ask(line, timeout)` gives the next line, or None once it is dead."""

    def write(self, files: Mapping[str, bytes]) -> None:
        """Put files in, making their folders and replacing what is in the way. A full disk raises OSError."""

    def read(self, path: str = ".") -> dict[str, bytes]:
        """The regular files at or under `path`, keyed as `write` takes them. Links are never followed.

        It gives at most 64 MB, leaving out the largest files.
        """

    def close(self) -> None:
        """Remove it. Safe from any thread and more than once; a call that it cuts off raises."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...
