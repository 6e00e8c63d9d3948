"""Errors that reach the user as a message, without a traceback."""

import difflib
import importlib
import sys
from collections.abc import Iterable
from types import ModuleType


class UsageError(Exception):
    """Bad usage or input. The message names the cause and the cure. Exit status 2."""


class RunError(Exception):
    """A run could not go on. What it stored is kept. Exit status 1."""


def refuse_windows() -> None:
    """File locks, forked graders and sandboxes all need a Unix."""
    if sys.platform == "win32":
        raise UsageError(
            "grpoctl needs Linux or macOS. On Windows, run `wsl --install` and use it in WSL, where a GPU works too."
        )


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that does not exist, with the nearest one that does."""
    names = sorted(known)
    if near := difflib.get_close_matches(name, names, n=1):
        return UsageError(f"Unknown {kind} {name!r}. Did you mean {near[0]!r}?")
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return UsageError(f"Unknown {kind} {name!r}. " + (f"Choose from: {listed}." if names else "There are none."))


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # A broken install can raise anything.
        raise UsageError(
            f"This needs {module}, which did not import ({error}). In the grpoctl checkout: pip install '.[{extra}]'"
        ) from error
