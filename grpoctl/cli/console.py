"""Where words go. Whatever a model or a file wrote is printed as text: never as markup, never as terminal codes."""

import re

from rich.console import Console
from rich.text import Text

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(value: object, style: str = "") -> Text:
    return Text(CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value)), style)


def say(message: object, style: str = "") -> None:
    """A message on stderr, unwrapped, so that a command in it can be copied."""
    err.print(plain(message, style), soft_wrap=True)


def line(message: object, style: str = "") -> None:
    out.print(plain(message, style), soft_wrap=True)
