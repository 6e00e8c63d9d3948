"""Reading `--try KEY=A,B`."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ..core.errors import UsageError
from .keywords import as_json
from .options import value_of

Tried = Mapping[str, Iterable[Any]] | Iterable[str] | None


def values_to_try(given: Tried) -> dict[str, list[Any]]:
    """Each setting's values, from a dict of them or from texts as the command line takes them."""
    texts = [given] if isinstance(given, str) else given or []
    tried: dict[str, list[Any]] = {}
    for key, values in given.items() if isinstance(given, Mapping) else map(_key_and_values, texts):
        if key in tried:
            raise UsageError(f"--try {key} was given twice. Give all its values in one, with commas between them.")
        if not isinstance(values, Iterable) or isinstance(values, Mapping):
            raise UsageError(f"`try_` takes a list of values for {key}, not {values!r:.60}.")
        tried[key] = _split(values) if isinstance(values, str) else as_json(list(values), key)
    return tried


def _key_and_values(text: object) -> tuple[str, str]:
    key, equals, values = str(text).partition("=")
    if not equals or not key.strip():
        raise UsageError(f"{text!r} is not KEY=A,B.")
    return key.strip(), values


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
