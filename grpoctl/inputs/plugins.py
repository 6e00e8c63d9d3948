"""Finding environments, policies and reward functions, by installed name or in a user's file."""

import functools
import hashlib
import importlib
import math
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any, cast

from ..core.env import Context, Env
from ..core.errors import UsageError, unknown
from .user_code import load, read_source, split_spec


@dataclass(frozen=True)
class RewardSpec:
    """`name` labels the reward's part and its arguments; `target` is what `find_reward` takes."""

    name: str
    target: str
    weight: float = 1.0


def find_env(spec: str) -> type[Env]:
    """The class that `NAME` or `FILE.py:CLASS` names."""
    if file := split_spec(spec):
        found = load(*file, "class")
    elif spec in (installed := _installed("grpoctl.envs")):
        found = _load_entry(installed[spec])
    else:
        raise UsageError(f"{unknown('environment', spec, installed)} Your own is FILE.py:CLASS.")
    if not isinstance(found, type):
        raise UsageError(f"{spec} is not a class. An environment is a class with reset(task) and step(reply).")
    for method in ("reset", "step"):
        if getattr(found, method, None) in (None, getattr(Env, method)):
            raise UsageError(f"{spec} has no {method} method. An environment needs reset(task) and step(reply).")
    return found if issubclass(found, Env) else _as_env(cast(Any, found))


def instantiate(env_class: type[Env], arguments: Mapping[str, Any], context: Context) -> Env:
    env = env_class.__new__(env_class)
    env.context = context
    env_class.__init__(env, **arguments)
    return env


def find_function(spec: str) -> Callable[..., Any]:
    """The function that `FILE.py:FUNCTION` names."""
    if not (file := split_spec(spec)):
        raise UsageError(f"{spec!r} names no function. Write FILE.py:FUNCTION.")
    return cast(Callable[..., Any], load(*file, "function"))


def parse_reward(spec: str) -> RewardSpec:
    """Split `NAME` or `FILE.py:FUNCTION`, with an optional `@WEIGHT`."""
    target, at, text = spec.rpartition("@")
    if not at or ".py" in text:  # The @ is part of the path.
        target, text = spec, "1"
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise UsageError(f"The weight in --reward {spec} is not a number. Write it like {target}@0.5")
    file = split_spec(target)
    return RewardSpec(file[1] if file else target, target, weight)


def find_reward(target: str, source: bytes | None = None) -> Callable[..., Any]:
    """A reward function, or the class or factory that makes one. `source` stands in for a user's file on disk."""
    if file := split_spec(target):
        return cast(Callable[..., Any], load(*file, "function", source))
    if target in (installed := _installed("grpoctl.rewards")):
        return cast(Callable[..., Any], _load_entry(installed[target]))
    trl = importlib.import_module("trl.rewards")
    names = [name for name in trl.__all__ if not name.endswith("_rewards")]  # Those are its modules.
    for name in (target.removeprefix("trl.rewards."), f"get_{target}"):
        if name in names:
            return cast(Callable[..., Any], getattr(trl, name))
    raise UsageError(f"{unknown('reward', target, [*installed, *names])} Your own is FILE.py:FUNCTION.")


def absolute(spec: str) -> str:
    """The same spec, valid from any folder."""
    if not (file := split_spec(spec)):
        return spec
    return f"{file[0]}:{file[1]}" if file[1] else str(file[0])


def code_hash(spec: str) -> str | None:
    """The SHA-256 of the file in a spec, or None for a name. Files that it imports are not covered."""
    file = split_spec(spec)
    return hashlib.sha256(read_source(file[0])).hexdigest() if file else None


def _installed(group: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=group)}


def _load_entry(entry: EntryPoint) -> Any:
    try:
        return entry.load()
    except Exception as error:
        raise UsageError(
            f"The plug-in {entry.name!r} ({entry.value}) did not import: {type(error).__name__}: {error}"
        ) from error


@functools.cache
def _as_env(plain: type) -> type[Env]:
    """Give a class that only has `reset` and `step` the optional methods too."""
    return types.new_class(
        plain.__name__, (plain, Env), exec_body=lambda body: body.update(__module__=plain.__module__)
    )
