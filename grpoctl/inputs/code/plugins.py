"""Finding environments, policies and reward functions, by installed name, in a user's file, or as objects."""

import copy
import functools
import hashlib
import importlib
import math
import re
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, cast

from ...core.env import Context, Env
from ...core.errors import UsageError, unknown
from ..tools.trl_classes import as_env, written_for_trl
from .fingerprints import Fingerprint
from .objects import find_object, is_object
from .user_code import (
    in_running_script,
    load,
    load_from_module,
    read_source,
    source_file,
    split_module_spec,
    split_spec,
)

GLOBALS = "reward_globals"
MODEL = "model:"


@dataclass(frozen=True)
class RewardSpec:
    """A parsed `--reward`. `name` labels its part and its arguments; `target` is what `find_reward` takes."""

    name: str
    target: str
    weight: float = 1.0

    @property
    def model(self) -> str | None:
        """The Hub id or the folder of a reward model."""
        return self.target.removeprefix(MODEL) if self.target.startswith(MODEL) else None

    @property
    def args(self) -> dict[str, Any]:
        return {"model": self.model} if self.model else {}


def find_env(spec: str) -> type[Env]:
    """The class that an installed name or the user's own code stands for."""
    if is_users(spec):
        found = _users(spec, "class")
    elif spec in (installed := _installed("grpoctl.envs")):
        found = _load_entry(installed[spec])
    else:
        raise UsageError(f"{unknown('environment', spec, installed)} Your own is FILE.py:CLASS.")
    if not isinstance(found, type):
        raise UsageError(f"{spec} is not a class. An environment is a class with reset(task) and step(reply).")
    if written_for_trl(found):
        return as_env(found, cast(Any, find_env("prompts")))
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
    if not is_users(spec):
        raise UsageError(f"{spec!r} names no function. Write FILE.py:FUNCTION or package.module:FUNCTION.")
    return cast(Callable[..., Any], _users(spec, "function"))


def is_users(spec: str) -> bool:
    """Whether a spec is `FILE.py:NAME`, `package.module:NAME` or an object's, and not an installed name."""
    return is_object(spec) or bool(split_spec(spec) or split_module_spec(spec))


def live(spec: str) -> Any:
    """What a spec stands for, if this process has it without loading anything. Else None."""
    return find_object(spec) if is_object(spec) else in_running_script(spec)


def parse_reward(spec: str) -> RewardSpec:
    """Split `NAME`, `FILE.py:FUNCTION` or `model:ID`, with an optional `@WEIGHT`."""
    target, at, text = spec.rpartition("@")
    if not at or ".py" in text or (spec.startswith(MODEL) and "/" in text):  # The @ is part of the path.
        target, text = spec, "1"
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise UsageError(f"The weight in --reward {spec} is not a number. Write it like {target}@0.5")
    if target.startswith(MODEL):
        return RewardSpec(_model_name(target), target, weight)
    file = split_spec(target)
    return RewardSpec(file[1] if file else target.rpartition(":")[2], target, weight)


def find_reward(target: str, source: bytes | None = None) -> Callable[..., Any]:
    """A reward function, or the class or factory that makes one. `source` stands in for a user's file on disk."""
    if target.startswith(MODEL):
        return cast(Callable[..., Any], importlib.import_module("grpoctl.rewards.model").RewardModel)
    if is_users(target):
        return cast(Callable[..., Any], _users(target, "function", source))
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
    if spec.startswith(MODEL) and spec != MODEL and (folder := Path(spec.removeprefix(MODEL)).expanduser()).is_dir():
        return f"{MODEL}{folder.absolute()}"  # A link stays, as the reward is named after it.
    if not (file := split_spec(spec)):
        return spec
    return f"{file[0]}:{file[1]}" if file[1] else str(file[0])


def code_hash(spec: str) -> str | None:
    """An object's fingerprint, or the SHA-256 of a spec's file but not of its imports. None for a name."""
    if is_object(spec):
        return Fingerprint(find_object(spec), mutable=False).code
    file = source_file(spec)
    return hashlib.sha256(read_source(file)).hexdigest() if file else None


def reward_hashes(reward: RewardSpec) -> dict[str, str | None]:
    """A reward's hashes, by labels for the user. It runs on a copy, so its lists and dicts count as settings."""
    if not is_object(reward.target):
        return {f"reward_code:{reward.name}": code_hash(reward.target)}
    found = Fingerprint(find_object(reward.target), mutable=True)
    return {f"reward_code:{reward.name}": found.code, f"{GLOBALS}:{reward.name}": found.globals}


def _model_name(target: str) -> str:
    """A reward model's name: the last part of its id, as in TRL, without dots, which divide a setting's key."""
    if not (name := Path(target.removeprefix(MODEL)).name):
        raise UsageError(f"--reward {target} names no model. Write model:ID for one on the Hub, or model:FOLDER.")
    return re.sub(r"[^\w-]", "_", name)


def _users(spec: str, kind: str, source: bytes | None = None) -> Any:
    if (found := live(spec)) is not None:
        return _env_class(found) if kind == "class" and is_object(spec) else found
    if module := split_module_spec(spec):
        return load_from_module(*module, kind)
    return load(*cast(tuple[Path, str], split_spec(spec)), kind, source)


def _env_class(given: Any) -> type:
    """A class as it is. For an instance or a function that makes one, a class whose objects are copies or calls."""
    if isinstance(given, type):
        return given
    if isinstance(given, Mapping):
        raise UsageError("A run has one environment class, not a dict. Write one whose `reset` picks by a column.")
    make = functools.partial(copy.deepcopy, given) if hasattr(given, "reset") else given
    try:
        example = make()
    except Exception as error:
        raise UsageError(
            f"Each episode needs an environment of its own, and making one raised {error!r}. "
            "Give a class, or a function without arguments that makes one."
        ) from error
    getattr(example, "close", lambda: None)()

    def new(cls: type) -> Any:
        made = make()
        made.__class__ = cls
        return made

    members = {"__new__": new, "__init__": lambda self: None}
    return types.new_class(type(example).__name__, (type(example),), exec_body=lambda body: body.update(members))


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
