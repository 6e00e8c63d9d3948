"""Calling reasoning-gym, which this process never imports. A run keeps one process for it, and one in a sandbox."""

import json
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

from grpoctl import Context, RunError, Sandbox, UsageError, open_sandbox

PATIENCE = 3600.0  # The limits that count are on processor time, inside.


class LibraryError(RunError):
    """The library raised, or its process ended."""


class Library:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._turn = sandbox, threading.Lock()
        self._process = self._start()

    def call(self, function: str, *arguments: Any) -> Any:
        """What that function of `inside.py` gives."""
        with self._turn:
            line = self._process.ask(json.dumps([function, *arguments]), PATIENCE)
            if line is None:
                self._process = self._start()
                raise LibraryError("reasoning-gym's process ended, or gave more than it may")
        outcome = json.loads(line)
        if "error" in outcome:
            raise LibraryError(outcome["error"])
        return outcome["result"]

    def _start(self) -> Any:
        self._sandbox.write({"inside.py": Path(__file__).with_name("inside.py").read_bytes()})
        return self._sandbox.start([self._sandbox.python, "inside.py"])


_open: dict[tuple[int, bool], Library] = {}
_opening = threading.Lock()


def library(context: Context, confined: bool) -> Library:
    """The episodes of a run share it, since the import takes seconds. It goes when the run's context does."""
    key = id(context), confined
    with _opening:
        if key not in _open:
            if confined and context.sandbox.kind == "kubernetes":
                raise UsageError("reasoning-gym's libraries do not go into a pod. Use --sandbox bubblewrap or podman.")
            installed = [folder for folder in map(Path, dict.fromkeys(sys.path)) if any(folder.glob("*.dist-info"))]
            sandbox = open_sandbox(context, libraries=installed, confined=confined)
            weakref.finalize(context, _close, key, sandbox)
            _open[key] = Library(sandbox)
        return _open[key]


def _close(key: tuple[int, bool], sandbox: Sandbox) -> None:
    _open.pop(key, None)
    sandbox.close()
