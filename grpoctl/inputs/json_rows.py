"""Rows from JSON and JSONL. People mix the two up, so either may hold an array or a series of values."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ..core.errors import UsageError
from .text import PROMPT_COLUMNS, check_size

MAX_DEPTH = 64

_BLANK = re.compile(r"\s*")
_WRAPPERS = {"data", "rows", "records", "items", "examples", "tasks", "prompts", "questions"}


def json_rows(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each row with the line on which it starts."""
    cursor = _Cursor(text, name)
    while cursor.peek():
        if cursor.take("["):
            yield from _array(cursor)
        else:
            line, value = cursor.value()
            yield from ((line, row) for row in _unwrap(value))
            cursor.take(",")


def too_deep(source: str) -> UsageError:
    return UsageError(f"{source}: this row nests over {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


def _array(cursor: "_Cursor") -> Iterator[tuple[int, Any]]:
    while not cursor.take("]"):
        yield cursor.value()
        if not cursor.take(",") and cursor.peek() != "]":
            raise UsageError(f"{cursor.name}:{cursor.line}: broken JSON: expecting ',' or ']' after a row.")


def _unwrap(value: Any) -> list[Any]:
    """The rows of an export such as `{"data": [...]}`. Anything else is one row."""
    if isinstance(value, dict) and not any(key.strip().lower() in PROMPT_COLUMNS for key in value):
        lists = [item for key, item in value.items() if key.lower() in _WRAPPERS and isinstance(item, list)]
        if len(lists) == 1:
            return lists[0]
    return [value]


class _Cursor:
    def __init__(self, text: str, name: str) -> None:
        self.text, self.name, self.at, self.line = text, name, 0, 1
        self.decoder = json.JSONDecoder()

    def peek(self) -> str:
        if blank := _BLANK.match(self.text, self.at):
            self._move(blank.end())
        return self.text[self.at : self.at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.at += found
        return found

    def value(self) -> tuple[int, Any]:
        self.peek()
        line, source = self.line, f"{self.name}:{self.line}"
        try:
            value, end = self.decoder.raw_decode(self.text, self.at)
        except RecursionError:
            raise too_deep(source) from None
        except json.JSONDecodeError as error:
            place = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}"
            raise UsageError(
                f"{source}: broken JSON: {error.msg.removesuffix(' at')} at {place}. Fix or drop the row."
            ) from error
        except ValueError as error:
            raise UsageError(f"{source}: a number has too many digits. Put it in quotes.") from error
        if len(_unwrap(value)) == 1:
            check_size(end - self.at, source)
        self._move(end)
        return line, value

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to
