"""Loading a name from a user's Python file."""

import hashlib
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core.errors import UsageError, unknown

_lock = threading.RLock()
_folders: set[Path] = set()


def split_spec(spec: str) -> tuple[Path, str] | None:
    """The absolute file of `FILE.py:REST` and the rest, or None where the spec names no file."""
    file, _, rest = spec.rpartition(":")
    if not file.endswith(".py"):
        file, rest = spec, ""
    return (Path(file).expanduser().absolute(), rest) if file.endswith(".py") else None


def read_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def load(path: Path, name: str, kind: str, source: bytes | None = None) -> Any:
    """The `kind` (class or function) called `name` in a file, or in an earlier `source` of that file."""
    module = _module(path, read_source(path) if source is None else source)
    if callable(found := getattr(module, name, None)):
        return found
    own = [
        key
        for key, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", "") == module.__name__
    ]
    if not name:
        raise UsageError(f"Name the {kind} after the file, as in {path.name}:{own[-1] if own else kind.upper()}")
    raise UsageError(f"{path}: {unknown(kind, name, own)}")


def _module(path: Path, source: bytes) -> ModuleType:
    # Never the file's own name, which may be `rewards` or `random`, or be shared with a file in another folder.
    name = "grpoctl_user_" + hashlib.sha256(bytes(path) + b"\0" + source).hexdigest()[:16]
    with _lock:
        if name in sys.modules:
            return sys.modules[name]
        module = sys.modules[name] = ModuleType(name)  # Dataclasses look their module up while it runs.
        module.__file__ = str(path)
        try:
            with _siblings_first(path.parent):
                exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, KeyboardInterrupt):
                raise
            raise UsageError(_describe(error, path)) from error
        return module


@contextmanager
def _siblings_first(folder: Path) -> Iterator[None]:
    """Afterwards the folder goes last: late imports of siblings work, and a `datasets.py` there hides no library."""
    for sibling in folder.glob("*.py"):
        loaded = getattr(sys.modules.get(sibling.stem), "__file__", None)
        if loaded and sibling.stem != "__main__" and Path(loaded).parent in _folders - {folder}:
            del sys.modules[sibling.stem]  # Another user file's sibling of the same name.
    _folders.add(folder)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def _describe(error: BaseException, path: Path) -> str:
    if isinstance(error, SyntaxError) and error.filename and error.filename.endswith(".py"):
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == str(path) or Path(frame.filename).parent == path.parent]
    where = f"{own[-1].filename}:{own[-1].lineno}" if own else path
    return f"{where}: importing the file raised {type(error).__name__}: {error}"
