"""Reading `--try KEY=A,B`."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ..core.errors import UsageError
from .keywords import as_json
from .options import key_and_text, value_of

Tried = Mapping[str, Iterable[Any]] | Iterable[str] | None


def values_to_try(given: Tried) -> dict[str, list[Any]]:
    """Each setting's values, from a dict of them or from texts as the command line takes them."""
    texts = [given] if isinstance(given, str) else given or []
    tried: dict[str, list[Any]] = {}
    pairs = given.items() if isinstance(given, Mapping) else (key_and_text(str(text), "KEY=A,B") for text in texts)
    for key, values in pairs:
        if key in tried:
            raise UsageError(f"--try {key} was given twice. Give all its values in one, with commas between them.")
        if not isinstance(values, Iterable) or isinstance(values, Mapping):
            raise UsageError(f"`try_` takes a list of values for {key}, not {values!r:.60}.")
        tried[key] = _split(values) if isinstance(values, str) else as_json(list(values), key)
    return tried


def _split(text: str) -> list[Any]:
    """Split at each comma that is not within a JSON value, such as a list of layers."""
    values = []
    while True:
        text, end = text.lstrip(), 0
        with suppress(ValueError, RecursionError):
            end = json.JSONDecoder().raw_decode(text)[1]
        rest, comma, after = text[end:].partition(",")
        values.append(value_of((text[:end] + rest).strip()))
        if not comma:
            return values
        text = after
