"""Runs the tests on the original, and answers with the calls that they make into one module."""

import ast
import contextlib
import functools
import inspect
import sys
from collections.abc import Generator
from pathlib import Path
from types import FrameType
from typing import Any

import pytest

from .calling import find, pack, serve
from .runner import run_pytest
from .values import describe, is_plain

CALLS, CHARACTERS = 1000, 2000


class Watcher:
    """A pytest plug-in. For each function it keeps the tests that reach it, and its first distinct calls."""

    def __init__(self, path: str, module: str) -> None:
        self.tests: dict[str, set[str]] = {}
        self.calls: dict[str, dict[str, dict[str, Any]]] = {}
        self.literals: set[str] = set()
        self._file, self._module = str(Path(path).resolve()), module

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        self._item = item
        self.literals |= _literals(item.path)
        sys.settrace(self._on_call)
        try:
            return (yield)
        finally:
            sys.settrace(None)

    pytest_runtest_setup = pytest_runtest_call

    def _on_call(self, frame: FrameType, *_: object) -> None:
        code = frame.f_code
        # A generator is called again at each `yield`, from a later line.
        if code.co_filename == self._file and "<" not in code.co_qualname and frame.f_lineno == code.co_firstlineno:
            self.tests.setdefault(code.co_qualname, set()).add(self._item.nodeid)
            if len(calls := self.calls.setdefault(code.co_qualname, {})) < CALLS:
                with contextlib.suppress(Exception):  # Not every argument can be pickled.
                    self._keep(frame, calls)

    def _keep(self, frame: FrameType, calls: dict[str, dict[str, Any]]) -> None:
        function = find(self._module, frame.f_code.co_qualname)
        parameters = inspect.signature(function).parameters
        every = {name: frame.f_locals[name] for name in parameters}
        given = {name: value for name, value in every.items() if value is not parameters[name].default}
        if len(packed := pack(function, given)) <= CHARACTERS:
            key = repr([getattr(value, "__dict__", value) for _, value in sorted(every.items())])
            call = calls.setdefault(packed, {"arguments": packed, "key": key[:CHARACTERS], "test": None})
            if frame.f_back and frame.f_back.f_code.co_filename == str(self._item.path) and is_plain(given):
                call["test"] = call["test"] or self._item.nodeid


@functools.cache
def _literals(path: Path) -> set[str]:
    found = set()
    for node in ast.walk(ast.parse(path.read_bytes() if path.suffix == ".py" else "")):
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            found.add(describe(ast.literal_eval(node)))
    return found


def _watch(request: dict[str, Any]) -> dict[str, Any]:
    watcher = Watcher(request["path"], request["module"])
    run_pytest(request["roots"], ["--assert=plain", *request["files"]], watcher)
    functions = {name: [sorted(tests), [*watcher.calls[name].values()]] for name, tests in watcher.tests.items()}
    return {"functions": functions, "literals": sorted(watcher.literals - {"None"})}


def main() -> None:
    serve(_watch)
