"""From a function's keywords to settings. Functions and classes become names, and rows in memory become a file."""

import functools
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..core.errors import UsageError, unknown
from ..core.layers import Layer, flatten, plain_key
from ..core.settings import SOURCE_SECTIONS
from ..core.source_entries import MIX, with_weight
from ..inputs.code.objects import object_spec
from ..inputs.data.memory_rows import as_jsonl
from ..inputs.data.rows import names_data
from ..registry.files import store_rows
from ..registry.home import Home
from .options import Options, as_settings, options_of

CODE = {"env.name": "env", "env.agent": "agent", "rollout.policy": "policy", "teacher.policy": "teacher"}
DATA = ("data.path", "data.eval_path", "warm_start.data")
SOURCES = ("env.name", "data.path")
Objects = dict[str, Any]


def layer_of(options: Options, settings: Mapping[str, Any] | None, keywords: Mapping[str, Any]) -> Layer:
    """`settings` with the keywords above them. A keyword that is None was not given."""
    keywords = dict(keywords)
    if "env" in options and (entries := keywords.pop(MIX, None)) is not None:
        if keywords.get("env") is not None:
            raise UsageError("`env` and `mix` both name sources. Give each source in an entry of `mix`.")
        entries = [_entry(entry) for entry in entries] if isinstance(entries, list | tuple) else [entries]
        return layer_of(options, settings, keywords) | flatten({MIX: entries})
    for name in sorted(keywords.keys() - options.keys()):
        raise UsageError(f"{unknown('keyword', name, options)} Any setting can go into `settings`, by its dotted key.")
    if not isinstance(settings, Mapping | None):
        raise UsageError(f"`settings` is a dict of dotted keys, not {settings!r:.60}. Name the keyword, as in data=...")
    values = {options[name]: value for name, value in keywords.items() if value is not None}
    return flatten(settings or {}) | flatten(as_settings(values))


def _entry(given: Any) -> Any:
    """An entry of `mix`, which may hold the keywords of `train` beside settings."""
    if not isinstance(given, Mapping):
        return given
    options = options_of("train")
    tables = [key for key in SOURCE_SECTIONS if isinstance(given.get(key), Mapping)]
    named = [key for key in given if key in options and key not in ("name", *tables)]
    others = {key: value for key, value in given.items() if key not in named}
    return others | as_settings({options[key]: given[key] for key in named if given[key] is not None})


def with_ref(layer: Layer, ref: str | Path | None) -> Layer:
    if ref is not None and str(given := layer.setdefault("model.adapter", ref)) != str(ref):
        raise UsageError(f"model.adapter was given twice, as {given} and as {ref}. Give it once.")
    return layer


def storable(layer: Layer, home: Home) -> tuple[Layer, Objects]:
    """The layer as JSON, and the objects that it now names."""
    objects: Objects = {}

    def stored(key: str, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, str | None):
            return value
        if key == "reward.functions":
            return _rewards(value, objects)
        if key == "env.tools":
            tools = value if isinstance(value, Iterable) else [value]
            return [tool if isinstance(tool, str) else _named(tool, "tool", objects) for tool in tools]
        if key in CODE:
            return _named(value, CODE[key], objects)
        if key in DATA:
            return str(store_rows(home, as_jsonl(value)))
        if key == "rollout.seeds" and isinstance(value, range):
            return f"{value.start}:{value.stop}:{value.step}"
        return ",".join(map(str, value)) if key == "rollout.seeds" and isinstance(value, list | tuple) else value

    plain: Layer = {}
    for key, value in layer.items():
        if key in SOURCES and (sources := _sources(key, value)):
            plain[key] = [stored(key, one) + ("" if weight is None else f"@{weight}") for one, weight in sources]
        else:
            plain[key] = as_json(stored(plain_key(key), value), key)
    return plain, objects


def _sources(key: str, given: Any) -> list[tuple[Any, float | None]]:
    """The sources that `env` or `data` lists, with any weights. Empty where it is one, as a list of prompts is."""
    items = [given] if _is_pair(given) else given if isinstance(given, list | tuple) else []
    if key == "data.path" and not all(_is_pair(item) or names_data(with_weight(item)[0]) for item in items):
        return []
    return [with_weight(item) for item in items]


def _is_pair(given: Any) -> bool:
    return isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], numbers.Real | None)


def _rewards(given: Any, objects: Objects) -> list[str]:
    """One reward or several, each perhaps as `(reward, weight)`. In a dict, the keys are the functions' names."""
    if isinstance(given, Mapping):
        return [_reward(item, objects, str(name)) for name, item in given.items()]
    several = isinstance(given, Iterable) and not (callable(given) or _is_weighted(given))
    return [_reward(item, objects) for item in (given if several else [given])]


def _reward(given: Any, objects: Objects, name: str | None = None) -> str:
    if _is_weighted(given):
        return f"{_reward(given[0], objects, name)}@{float(given[1])}"
    if callable(given):
        return _named(given, "reward", objects, name)
    if isinstance(given, str) and name is None:
        return given
    raise UsageError(
        f"{given!r:.60} is no reward. Give names, functions or (reward, weight) pairs, or a dict of functions."
    )


def _is_weighted(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], numbers.Real)


def _named(value: Any, keyword: str, objects: Objects, name: str | None = None) -> str:
    """Its spec. Of several with one name, as lambdas have, the later ones get numbers."""
    inner = value.func if isinstance(value, functools.partial) else value
    name = re.sub(r"\W+", "_", name or getattr(inner, "__name__", type(inner).__name__).strip("<>"))
    spec, number = object_spec(keyword, name), 1
    while objects.setdefault(spec, value) is not value:
        spec = object_spec(keyword, f"{name}_{(number := number + 1)}")
    return spec


def as_json(value: Any, key: str) -> Any:
    """Anything else would be stored as its `str`, and so reach the run as something else than was given."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: as_json(item, key) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, key) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    cure = "Give its Hub id or its folder." if key.startswith("model.") else "Bind it with functools.partial instead."
    raise UsageError(f"{key} is stored with the run as JSON, so it cannot be a {type(value).__name__}. {cure}")
