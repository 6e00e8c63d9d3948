"""From a function's keywords to settings. Functions and classes become names, and rows in memory become a file."""

import functools
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..core.errors import UsageError, unknown
from ..core.layers import Layer, flatten
from ..inputs.code.objects import object_spec
from ..inputs.data.memory_rows import as_jsonl
from ..registry.files import store_rows
from ..registry.home import Home
from .options import Options, as_settings

CODE = {"env.name": "env", "env.agent": "agent", "rollout.policy": "policy", "teacher.policy": "teacher"}
DATA = ("data.path", "data.eval_path", "warm_start.data")
Objects = dict[str, Any]


def layer_of(options: Options, settings: Mapping[str, Any] | None, keywords: Mapping[str, Any]) -> Layer:
    """`settings` with the keywords above them. A keyword that is None was not given."""
    for name in sorted(keywords.keys() - options.keys()):
        raise UsageError(f"{unknown('keyword', name, options)} Any setting can go into `settings`, by its dotted key.")
    if not isinstance(settings, Mapping | None):
        raise UsageError(f"`settings` is a dict of dotted keys, not {settings!r:.60}. Name the keyword, as in data=...")
    values = {options[name]: value for name, value in keywords.items() if value is not None}
    return flatten(settings or {}) | flatten(as_settings(values))


def with_ref(layer: Layer, ref: str | Path | None) -> Layer:
    if ref is not None and str(given := layer.setdefault("model.adapter", ref)) != str(ref):
        raise UsageError(f"model.adapter was given twice, as {given} and as {ref}. Give it once.")
    return layer


def storable(layer: Layer, home: Home) -> tuple[Layer, Objects]:
    """The layer as JSON, and the objects that it now names."""
    objects: Objects = {}
    plain: Layer = {}
    for key, value in layer.items():
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif key == "reward.functions" and not isinstance(value, str | None):
            value = _rewards(value, objects)
        elif key == "env.tools" and not isinstance(value, str | None):
            tools = value if isinstance(value, Iterable) else [value]
            value = [tool if isinstance(tool, str) else _named(tool, "tool", objects) for tool in tools]
        elif key in CODE and not isinstance(value, str | None):
            value = _named(value, CODE[key], objects)
        elif key in DATA and not isinstance(value, str | None):
            value = str(store_rows(home, as_jsonl(value)))
        elif key == "rollout.seeds" and isinstance(value, range):
            value = f"{value.start}:{value.stop}:{value.step}"
        elif key == "rollout.seeds" and isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        plain[key] = _json(value, key)
    return plain, objects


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


def _json(value: Any, key: str) -> Any:
    """Anything else would be stored as its `str`, and so reach the run as something else than was given."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: _json(item, key) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json(item, key) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    cure = "Give its Hub id or its folder." if key.startswith("model.") else "Bind it with functools.partial instead."
    raise UsageError(f"{key} is stored with the run as JSON, so it cannot be a {type(value).__name__}. {cure}")
