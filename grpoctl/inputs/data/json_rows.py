"""Rows from JSON and JSONL. People mix the two up, so either may hold an array or a series of values."""

import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from ...core.errors import UsageError
from ...core.layers import MAX_DEPTH
from ..text import PROMPT_COLUMNS, check_size

_BLANK = re.compile(r"\s*")
_WRAPPERS = {"data", "rows", "records", "items", "examples", "tasks", "prompts", "questions"}


def json_rows(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each row with the line on which it starts."""
    cursor = _Cursor(text, name)
    first = True
    while cursor.peek():
        if cursor.take("["):
            yield from _array(cursor)
        else:
            line, value, size = cursor.value()
            cursor.take(",")
            rows = _unwrap(value, name) if first and not cursor.peek() else [value]
            check_size(size if len(rows) == 1 else 0, f"{name}:{line}")
            yield from ((line, row) for row in rows)
        first = False


def too_deep(source: str) -> UsageError:
    return UsageError(f"{source}: this row nests over {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


def _array(cursor: "_Cursor") -> Iterator[tuple[int, Any]]:
    while not cursor.take("]"):
        line, value, size = cursor.value()
        check_size(size, f"{cursor.name}:{line}")
        yield line, value
        if not cursor.take(",") and cursor.peek() != "]":
            raise UsageError(f"{cursor.name}:{cursor.line}: broken JSON: expecting ',' or ']' after a row.")


def _unwrap(value: Any, name: str) -> list[Any]:
    """The rows of a file that is one object: its columns, an export such as `{"data": [...]}`, or else one row."""
    if not isinstance(value, dict):
        return [value]
    fields = {key.strip().lower(): _column(item) for key, item in value.items()}
    lists = {key: item for key, item in fields.items() if isinstance(item, list)}
    prompts = [item for key, item in lists.items() if _singular(key) in PROMPT_COLUMNS]
    by_column = any(not any(isinstance(cell, dict) for cell in item) for item in prompts if item)
    if by_column and (len(lists) > 1 or lists.keys().isdisjoint(_WRAPPERS)):
        if len({len(item) for item in lists.values()}) > 1:
            sizes = ", ".join(f"{key} has {len(item)}" for key, item in lists.items())
            raise UsageError(f"{name}: its columns differ in length ({sizes}). Write one object for each row.")
        rows = [dict(zip(map(_singular, lists), cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
        used = set(lists)
    elif fields.keys().isdisjoint(PROMPT_COLUMNS) and len(used := lists.keys() & _WRAPPERS) == 1:
        rows = lists[min(used)]
    else:
        return [value]
    if others := sorted(fields.keys() - used):
        warnings.warn(f"{name}: only its rows are read, and not {', '.join(others):.200}.", stacklevel=1)
    return rows


def _column(value: Any) -> Any:
    """pandas writes a column as an object, by row number."""
    return [*value.values()] if isinstance(value, dict) and value and all(map(str.isdigit, value)) else value


def _singular(key: str) -> str:
    return key[:-1] if key.endswith("s") and key[:-1] in (*PROMPT_COLUMNS, "answer", "completion") else key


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

    def value(self) -> tuple[int, Any, int]:
        """The next value, with its line before it and its length after."""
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
        size = end - self.at
        self._move(end)
        return line, value, size

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to
