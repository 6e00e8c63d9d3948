"""Calls a module's functions with the arguments that it is sent, and answers with what each call gave."""

import base64
import importlib
import inspect
import json
import os
import pickle
import re
import signal
import sys
from collections.abc import Callable
from typing import Any

from .values import describe

RAISED, STOPPED = "raised ", "raised Stopped"
SECONDS = 0.25
EFFECTS = re.compile(
    r"os\.(remove|rmdir|rename|truncate|chmod|system|kill|exec|fork|posix_spawn)|shutil|subprocess|socket"
)


class Stopped(BaseException):
    """A call took too long or tried to change the world. Not an `Exception`, so that `except Exception` lets it by."""


def find(module: str, name: str) -> Any:
    """The function, or the one inside a property or a class method. A method takes its object as an argument."""
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = inspect.getattr_static(found, part)
    return getattr(found, "fget", None) or getattr(found, "__func__", found)


def pack(function: Any, arguments: dict[str, Any]) -> str:
    bound = inspect.signature(function).bind_partial()
    bound.arguments.update(arguments)
    return base64.b64encode(pickle.dumps((bound.args, bound.kwargs))).decode()


def unpack(packed: str) -> Any:
    return pickle.loads(base64.b64decode(packed))


def answer(module: str, name: str, packed: str, seconds: float = 0) -> str:
    """A function that returns nothing is known by the arguments that it changed. `seconds` are the processor's."""
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            positional, named = unpack(packed)
            values = [*positional, *named.values()]
            result = find(module, name)(*positional, **named)
            if result is not None:
                return describe(result)
            before, named = unpack(packed)
            pairs = zip(map(describe, values), map(describe, [*before, *named.values()]), strict=True)
            return " ".join(["None", *(new for new, old in pairs if new != old)])
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except BaseException as error:
        return RAISED + type(error).__name__


def _stop(*_: object) -> None:
    raise Stopped


def _refuse_effects(event: str, arguments: tuple[Any, ...]) -> None:
    """A varied path could name any file, and `--sandbox none` would not stand in the way."""
    if EFFECTS.match(event) or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        raise Stopped


def serve(job: Callable[[dict[str, Any]], object]) -> None:
    """Answers one request, after the greeting that names the import path's folders."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    sys.path[:0] = map(os.path.abspath, json.loads(requests.readline()))
    print("ready", file=answers, flush=True)
    print(json.dumps(job(json.loads(requests.readline()))), file=answers, flush=True)


def prepare(module: str) -> None:
    importlib.import_module(module)
    signal.signal(signal.SIGPROF, _stop)
    sys.addaudithook(_refuse_effects)


def _answers(request: dict[str, Any]) -> list[list[str]]:
    """The tests' own calls have no time limit, as the first may import something large."""
    prepare(module := request["module"])
    return [
        [*(answer(module, name, each) for each in seen), *(answer(module, name, each, SECONDS) for each in hidden)]
        for name, seen, hidden in request["functions"]
    ]


def main() -> None:
    serve(_answers)
