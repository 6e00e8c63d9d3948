"""Starting the programs of `inside` in a sandbox."""

import functools
import json
from pathlib import Path

from grpoctl import RunError, Sandbox

START_SECONDS = 120.0

# The modules get their own built-ins and leave `sys.modules` again, so the policy's code cannot patch them by name.
_LOADER = """import sys
sources, sys.argv[1:] = sys.argv[1:], []
for name, source in zip(sources[::2], sources[1::2]):
    module = sys.modules[name] = type(sys)(name)
    module.__package__ = "_swe"
    module.__builtins__ = dict(vars(__builtins__))
    exec(compile(source, name, "exec"), vars(module))
loaded = [sys.modules.pop(name) for name in sources[::2]]
module.main()"""
_ENV = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0"}


@functools.cache
def _source(module: str) -> str:
    return (Path(__file__).with_name("inside") / f"{module}.py").read_text("utf-8")


def command(sandbox: Sandbox, *modules: str) -> list[str]:
    """Loads `modules` and calls the last one's `main`. `-P` keeps the workspace off the import path."""
    sources = [part for module in modules for part in (f"_swe.{module}", _source(module))]
    return [sandbox.python, "-P", "-c", _LOADER, "_swe", "", *sources]


class Program:
    """Speaks JSON lines. It starts on first use, and again after it died."""

    def __init__(self, sandbox: Sandbox, modules: tuple[str, ...], greeting: object = None) -> None:
        self._sandbox = sandbox
        self._command = command(sandbox, *modules)
        self._greeting = json.dumps(greeting)
        self._running = False

    def ask(self, request: object, timeout: float) -> object:
        """None if it died, ran out of time or answered nonsense, all of which the code that it runs can bring about."""
        if not self._running:
            self._start()
        try:
            return json.loads(self._process.ask(json.dumps(request), timeout) or "")
        except (ValueError, RecursionError):
            self.kill()
            return None

    def kill(self) -> None:
        if self._running:
            self._running = False
            self._process.kill()

    def _start(self) -> None:
        self._process = self._sandbox.start(self._command, _ENV)
        if self._process.ask(self._greeting, START_SECONDS) != "ready":
            self._process.kill()
            raise NotStarted(f"Python did not start: {self._sandbox.run(self._command, 10, _ENV).output[-500:]}")
        self._running = True


class NotStarted(RunError):
    """A program ended before it was given any of the policy's code."""
