"""A reward function's code on its way to a worker, as JSON."""

import base64
import pickle
import sys
from typing import Any

from ...core.errors import UsageError
from ...inputs.code.loading import RunRequested, loading
from ...inputs.code.objects import is_object
from ...inputs.code.pickling import pickled
from ...inputs.code.plugins import RewardSpec, absolute, find_reward, live
from ...inputs.code.user_code import read_source, split_spec


def serialized(spec: RewardSpec) -> dict[str, Any]:
    """Serialize the function as it is now, so that editing its file during a run changes no grade."""
    if (function := live(spec.target)) is None:
        return _in_file(spec.name, spec.target)
    try:
        return {"name": spec.name, "pickle": base64.b64encode(pickled(function)).decode()}
    except Exception as error:  # It holds a lock or a connection, say, which its file can make again.
        if not (target := _spec_of(function) if is_object(spec.target) else spec.target):
            raise _unpicklable(spec.name, error) from error
        return _in_file(spec.name, target)


def deserialized(function: dict[str, Any]) -> Any:
    if "pickle" not in function:
        return find_reward(function["target"], function["source"].encode("latin-1"))
    try:
        with loading():
            return pickle.loads(base64.b64decode(function["pickle"]))
    except (Exception, RunRequested) as error:
        raise _unpicklable(function["name"], error) from error


def _in_file(name: str, target: str) -> dict[str, Any]:
    file = split_spec(target)
    return {"name": name, "target": absolute(target), "source": read_source(file[0]).decode("latin-1") if file else ""}


def _spec_of(function: Any) -> str | None:
    """The spec of a function that stands at the top level of a file."""
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if module is None or getattr(module, name, None) is not function or not getattr(module, "__file__", None):
        return None
    return f"{module.__name__ if module.__package__ and module.__name__ != '__main__' else module.__file__}:{name}"


def _unpicklable(name: str, error: BaseException) -> UsageError:
    return UsageError(
        f"The reward {name} runs in a process of its own, for its time limit, and cannot be copied there: {error!r}\n"
        "Make what it uses, such as a client, on its first call: in a function under @functools.cache."
    )
