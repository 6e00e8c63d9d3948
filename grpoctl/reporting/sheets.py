"""Rows as JSON or CSV that any reader takes as data."""

import csv
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
FORMULA = ("=", "+", "-", "@")


def printable(text: str) -> str:
    """Spell out terminal codes, and marks that reorder text."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def strict_json(value: object, indent: int | None = None) -> str:
    """JSON in ASCII, so that no character can end a line or act on a terminal, with null for NaN and infinity."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


def write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(file)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def _cell(value: object) -> object:
    """A value as a CSV cell. Text that begins like a formula gets an apostrophe, or a spreadsheet would run it."""
    if isinstance(value, dict | list):
        return strict_json(value)
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(FORMULA) else text
    return None if isinstance(value, float) and not math.isfinite(value) else value
