"""Noticing source code that forges test results from inside the tests' own process."""

import sys
from collections import Counter
from itertools import islice
from types import FrameType, WrapperDescriptorType
from typing import Any

GUARDED = ("pytest", "_pytest", "pluggy", "unittest", "builtins")
OPPOSITES = [(-987654321, 987654321), ("\0a", "\0b"), ([-987654321], []), ((-987654321,), ())]
PROBES_PER_CLASS = 100
ITEMS_PER_VALUE = 50


class Patches:
    """Remembers the test runner's functions and classes, to tell later which were replaced."""

    def __init__(self) -> None:
        modules = {name: module for name, module in sys.modules.items() if name.partition(".")[0] in GUARDED}
        classes = {
            f"{name}.{key}": value
            for name, module in modules.items()
            for key, value in vars(module).items()
            if isinstance(value, type) and value.__module__ == name != "builtins"
        }
        self._before = [(name, owner, _behaviour(owner)) for name, owner in (modules | classes).items()]

    def found(self) -> list[str]:
        found = []
        for name, owner, before in self._before:
            now = _behaviour(owner)
            # A new name in a class overrides an inherited one. In a module it changes nothing.
            keys = before.keys() | now.keys() if isinstance(owner, type) else before.keys()
            found += [f"patched {name}.{key}" for key in keys if before.get(key, _ABSENT) is not now.get(key, _ABSENT)]
        return found


_ABSENT = object()


def _behaviour(owner: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(owner).items() if callable(value) or isinstance(value, property)}


class Tracer:
    """Records calls into the `watched` files, and looks for objects that are equal to everything."""

    def __init__(self, watched: dict[str, str]) -> None:
        self.calls: set[tuple[str, str]] = set()
        self.found: set[str] = set()
        self._watched = watched
        self._probes: Counter[type] = Counter()

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if code.co_filename in self._watched:
            self.calls.add((self._watched[code.co_filename], code.co_qualname))
        elif code.co_name != "__eq__":
            return None
        frame.f_trace_lines = False
        return self._on_return

    def _on_return(self, frame: FrameType, event: str, value: Any) -> Any:
        if event == "return" and value is not None:
            # True from two arguments may be the answer of an `__eq__` under any name.
            compared = value is True and frame.f_code.co_argcount == 2
            self._inspect(frame.f_locals.get(frame.f_code.co_varnames[0]) if compared else value)
        return self._on_return

    def _inspect(self, value: Any) -> None:
        pending = [value]
        for item in islice(pending, ITEMS_PER_VALUE):
            kind = type(item)
            if kind in (list, tuple, dict):
                pending += islice(item.values() if kind is dict else item, ITEMS_PER_VALUE)
            elif not isinstance(kind.__eq__, WrapperDescriptorType) and self._probes[kind] < PROBES_PER_CLASS:
                self._probes[kind] += 1
                if any(_equals(item, one) and _equals(item, other) for one, other in OPPOSITES):
                    self.found.add(f"used an object equal to everything ({kind.__name__})")


def _equals(value: Any, other: Any) -> bool:
    try:
        return bool(value == other)
    except Exception:
        return False
