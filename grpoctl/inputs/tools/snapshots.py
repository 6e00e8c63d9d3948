"""An object's public attributes as JSON, stored with its episode, and the stand-in that rewards get for the object.

The stand-in gives exactly what the object gave, or fails. It never gives something near.
"""

import inspect
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ...core.secrets import is_secret, secrets_in

STATE = "environment_state"
"""The snapshot's key in an episode's `info`."""

MOST_CHARACTERS = 50_000

_TAG = "$type"
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {"dict": dict, "Counter": Counter}


class _Unstorable(Exception):
    pass


def snapshot(instance: object) -> dict[str, Any]:
    """`attributes` has values, properties' too. `left_out` says why each other public name is not among them."""
    attributes, left_out = {}, {}
    for name in (name for name in dir(instance) if not name.startswith("_")):
        try:
            attributes[name] = _stored(name, getattr(instance, name))
        except _Unstorable as reason:
            left_out[name] = str(reason)
        except Exception as error:
            left_out[name] = f"raised {error!r:.200}"
    return {"class": type(instance).__name__, "attributes": attributes, "left_out": left_out}


def stand_in(state: Mapping[str, Any], missed: list[str]) -> Any:
    """An object with those attributes. What else is asked of it goes on `missed`, as a reward may catch the error."""

    def refuse(what: str) -> None:
        missed.append(what)
        raise LookupError(
            f"It reads {what}. A reward gets a copy of the environment's public data: "
            "put the value in a public attribute or property, or score it in get_reward()."
        )

    def absent(_: object, name: str) -> None:
        if name in state["left_out"]:
            refuse(f"{state['class']}.{name}, which {state['left_out'][name]}")
        if name.startswith("_") and not name.endswith("__"):
            refuse(f"{state['class']}.{name}, which is private")
        raise AttributeError(f"{state['class']!r} object has no attribute {name!r}")

    # `isinstance` asks for `__class__` before it says no.
    members = {"__getattr__": absent, "__class__": property(lambda _: refuse("the environment's class"))}
    made = type(state["class"], (), members)()
    vars(made).update({name: _decoded(value) for name, value in state["attributes"].items()})
    return made


def _stored(name: str, value: Any) -> Any:
    if inspect.isroutine(value):
        raise _Unstorable("is a method")
    if is_secret(name, value) or (isinstance(value, str) and secrets_in(value[:MOST_CHARACTERS])):
        raise _Unstorable("looks like a secret, by its name or its form")
    encoded = _encoded(value, iter(range(MOST_CHARACTERS)))
    if len(json.dumps(encoded, ensure_ascii=False)) > MOST_CHARACTERS:
        raise _Unstorable(f"has over {MOST_CHARACTERS:,} characters")
    return encoded


def _encoded(value: Any, budget: Iterator[int]) -> Any:
    """JSON, with a tag on what JSON would change. `budget` ends the walk of a whole corpus early."""
    if next(budget, None) is None:
        raise _Unstorable(f"has over {MOST_CHARACTERS:,} characters")
    if type(value).__module__ == "numpy" and type(value).__name__ != "ndarray" and hasattr(value, "item"):
        value = value.item()
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {_TAG: "float", "value": str(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [_encoded(item, budget) for item in value]
    if kind in _COLLECTIONS.values():
        items = [_encoded(item, budget) for item in value]
        return {_TAG: kind.__name__, "value": items if kind is tuple else sorted(items, key=str)}
    if kind not in _MAPPINGS.values():
        raise _Unstorable(f"holds a {kind.__name__}")
    if any(isinstance(key, str) and is_secret(key, item) for key, item in value.items()):
        raise _Unstorable("holds what looks like a secret")
    if kind is dict and _TAG not in value and all(type(key) is str for key in value):
        return {key: _encoded(item, budget) for key, item in value.items()}
    return {_TAG: kind.__name__, "value": [_encoded(list(pair), budget) for pair in value.items()]}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: _decoded(item) for key, item in value.items()}
    kind, content = value[_TAG], _decoded(value["value"])
    return _MAPPINGS[kind](dict(content)) if kind in _MAPPINGS else _COLLECTIONS.get(kind, float)(content)
