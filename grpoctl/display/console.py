"""Where words go. Whatever a model or a file wrote is printed as text: never as markup, never as terminal codes."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from ..core.progress import log
from ..core.streams import discard


class Messages(Console):
    def on_broken_pipe(self) -> None:
        """Go on without output. Rich would exit, and so end the run of a program that called us."""
        discard(self.file.fileno())


out = Console(markup=False, highlight=False, emoji=False)
err = Messages(markup=False, highlight=False, emoji=False, stderr=True, force_jupyter=False)

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(value: object, style: str = "") -> Text:
    return Text(CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value)), style)


def say(message: object, style: str = "") -> None:
    """Print a message on stderr, unwrapped, so that a command in it can be copied."""
    err.print(plain(message, style), soft_wrap=True)


def line(message: object, style: str = "") -> None:
    out.print(plain(message, style), soft_wrap=True)


class SayOnce(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            say(*((f"Warning: {message}", "yellow") if record.levelno >= logging.WARNING else (message, "dim")))


@contextmanager
def saying() -> Iterator[None]:
    """Send the `grpoctl` logger's messages to stderr, each once."""
    handler, level, propagate = SayOnce(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
