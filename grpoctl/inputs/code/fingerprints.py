"""Hashes of live functions and classes, which are the same in every process and notebook that defines them alike."""

import dis
import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

from ...core.secrets import is_secret
from ...core.seeds import content_id
from .user_code import is_library

# How a call compiles depends on whether the cell that holds it also holds the import.
_INCIDENTAL = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}
_CONSTANTS = (str, bytes, int, float, complex, PurePath, re.Pattern, range, type(None), type(...))


class Fingerprint:
    """Hashes of an object. `code` covers it, the user's functions that it names, and the values bound to them.

    `globals` covers the global variables that they read. Lists, sets and dicts count only with `mutable`, since
    in code that runs in this process they may be logs and caches.
    """

    def __init__(self, value: Any, mutable: bool) -> None:
        self._mutable = mutable
        self._given = getattr(value, "__self__", value) if mutable else None
        self._seen: dict[int, Any] = {}
        self._globals: dict[str, Any] = {}
        self.code = content_id(self._described(value))
        self.globals = content_id(self._globals)

    def _described(self, value: Any) -> Any:
        if isinstance(value, _CONSTANTS):
            return repr(value)
        if isinstance(value, tuple):
            secret = len(value) == 2 and isinstance(value[0], str) and is_secret(*value)  # A name, and its value.
            return list(map(self._described, value[:1] if secret else value))
        if isinstance(value, frozenset):
            return sorted(map(self._described, value), key=str)
        if isinstance(value, CodeType):
            return self._instructions(value)
        if id(value) in self._seen:
            return None
        self._seen[id(value)] = value
        if isinstance(value, list | set | dict):
            items = value.items() if isinstance(value, dict) else value
            return self._described((frozenset if isinstance(value, set) else tuple)(items)) if self._mutable else None
        return self._definition(value)

    def _definition(self, value: Any) -> Any:
        if isinstance(value, functools.partial):
            return self._described((value.func, value.args, *value.keywords.items()))
        if isinstance(value, MethodType):
            return self._described((value.__func__, value.__self__))
        if isinstance(value, property):
            return self._described(value.fget)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, staticmethod | classmethod):
            return self._described(value.__func__)
        if "__wrapped__" in _fields(value):
            return self._described(value.__wrapped__)
        kind = value if isinstance(value, type) else type(value)
        # A library's object may be a client with a key. But where it is the reward itself, its fields are its settings.
        if is_library(kind.__module__) and (value is kind or value is not self._given):
            return kind.__qualname__
        own = {key: item for key, item in _fields(value).items() if callable(item) or not key.startswith("__")}
        return self._described((value.__bases__ if value is kind else kind, *sorted(own.items())))

    def _function(self, function: FunctionType) -> Any:
        code, namespace = function.__code__, function.__globals__
        # What the code itself assigns is state, such as a counter.
        state = {i.argval for i in _walk(code) if i.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        bound = [_contents(cell) for name, cell in cells if name not in state]
        bound += [function.__defaults__, *(function.__kwdefaults__ or {}).items()]
        if is_library(namespace.get("__name__")):
            return [function.__qualname__, self._described(tuple(bound))]
        for name in sorted({i.argval for i in _walk(code) if i.opname == "LOAD_GLOBAL"} & namespace.keys() - state):
            if name == "open":  # IPython puts one of its own among the globals.
                continue
            if callable(namespace[name]):
                bound.append(namespace[name])
            else:
                self._globals.setdefault(name, self._described(namespace[name]))
        return self._described((code, *bound))

    def _instructions(self, code: CodeType) -> list[Any]:
        """The bytecode without file names, lines or offsets. A jump is given by the index of its target."""
        kept = [i for i in dis.get_instructions(code) if i.opname not in _INCIDENTAL]
        return [
            code.co_varnames,
            *(
                [
                    i.opname.replace("LOAD_METHOD", "LOAD_ATTR"),
                    sum(other.offset < i.argval for other in kept)
                    if i.opcode in dis.hasjrel
                    else self._described(code.co_consts[i.arg or 0] if i.opcode in dis.hasconst else i.argval),
                ]
                for i in kept
            ),
        ]


def _walk(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _walk(inner)


def _fields(value: Any) -> Mapping[str, Any]:
    return getattr(value, "__dict__", {})


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable has not been assigned yet.
        return None
