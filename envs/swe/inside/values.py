"""Values as text that two honest solutions agree on."""

import hashlib
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import islice
from typing import Any

DEPTH, ITEMS, CHARACTERS = 6, 200, 120


def is_plain(value: Any, depth: int = DEPTH) -> bool:
    """Whether it can be written as a literal."""
    if type(value) in (list, tuple, set, dict):
        items = value.items() if type(value) is dict else value
        return depth > 0 and len(value) <= ITEMS and all(is_plain(item, depth - 1) for item in items)
    return math.isfinite(value) if type(value) is float else type(value) in (type(None), bool, int, str, bytes)


def describe(value: Any) -> str:
    """It hides rounding errors, the kind of a number or a sequence, and the order of a dict."""
    text = _text(value, DEPTH)
    return text if len(text) <= CHARACTERS else hashlib.sha256(text.encode()).hexdigest()


def _text(value: Any, depth: int) -> str:
    if isinstance(value, numbers.Real):
        number = float(value)
        return f"{round(number, 9) + 0:.9g}" if abs(number) < 1e8 else f"{number:.13g}"
    if isinstance(value, str):
        return ascii("".join(value))
    if isinstance(value, bytes | bytearray):
        return ascii(bytes(value))
    if depth == 0:
        return "..."
    if isinstance(value, Mapping | Set):
        items = value.items() if isinstance(value, Mapping) else value
        return "{" + ", ".join(sorted(_text(item, depth - 1) for item in islice(items, ITEMS))) + "}"
    if isinstance(value, Sequence | Iterator):
        return "[" + ", ".join(_text(item, depth - 1) for item in islice(value, ITEMS)) + "]"
    if callable(value):
        return "a function"
    if hasattr(value, "__dict__"):
        return type(value).__name__ + _text(vars(value), depth - 1)
    return type(value).__name__ if repr(value) == object.__repr__(value) else ascii(value)
