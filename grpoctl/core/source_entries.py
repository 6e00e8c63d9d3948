"""Sources as users list them: `[[mix]]` entries, and `NAME@WEIGHT`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import UsageError

MIX = "mix"
"""The section that holds the sources, and the `env.name` of a run that has several."""
NAME = re.compile(r"[\w-]{1,64}")
WEIGHTED = re.compile(r"(.+)@([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", re.DOTALL)
SHORT = {"env": "name", "data": "path", "reward": "functions"}


def with_weight(given: Any) -> tuple[Any, float | None]:
    """Take apart `(source, weight)` or `SOURCE@WEIGHT`. Only a final number is a weight, and not in a file's name."""
    source, weight = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    found = WEIGHTED.fullmatch(source) if weight is None and isinstance(source, str) else None
    return (found[1], float(found[2])) if found and not Path(source).exists() else (source, weight)


def check_source_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise UsageError(f"{name!r} cannot name a source. Use up to 64 letters, digits, dashes and underscores.")


def by_name(entries: Any) -> dict[str, dict[str, Any]]:
    """`[[mix]]` entries by name. One without is named after its file, else its agent, else its environment."""
    if not isinstance(entries, list | tuple) or not entries or not all(isinstance(e, Mapping) for e in entries):
        raise UsageError("`mix` lists sources: write [[mix]] above each, or in Python give a list of dicts.")
    named: dict[str, dict[str, Any]] = {}
    for number, given in enumerate(entries, 1):
        entry = {
            f"{key}.{SHORT[key]}" if key in SHORT and not isinstance(value, Mapping) else key: value
            for key, value in given.items()
        }
        for text in (entry.get("env.name"), entry.get("data.path")):
            if isinstance(text, str) and (weight := with_weight(text)[1]) is not None:
                raise UsageError(f"In [[mix]], {text} takes its weight on a line of its own: weight = {weight:g}")
        if not (name := str(entry.pop("name", None) or _default_name(entry))):
            raise UsageError(f"Source {number} of the mixture has no tasks. Give it an `env` or `data`.")
        check_source_name(name)
        if name in named:
            raise UsageError(f"Two sources are named {name}. Give each its own `name`, in an entry of [[mix]].")
        named[name] = {"weight": 1.0} | entry
    return named


def _default_name(entry: Mapping[str, Any]) -> str:
    def given(section: str, key: str) -> Any:
        return entry.get(f"{section}.{key}", entry.get(section, {}).get(key))

    data, code = given("data", "path"), given("env", "agent") or given("env", "name")
    if isinstance(data, str | os.PathLike):
        text = Path(os.fspath(data)).name.partition("@")[0].partition(".")[0] or "data"
    elif code:
        text = getattr(code, "__name__", str(code).rpartition(":")[2])
    else:
        text = "" if data is None else "data"
    return re.sub(r"[^\w-]+", "_", text)[:64]
