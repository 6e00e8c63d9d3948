"""Loading a name from a user's Python file or module."""

import hashlib
import importlib
import importlib.util
import re
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ...core.errors import UsageError, unknown
from .loading import RunRequested, loading

_MODULE_SPEC = re.compile(r"(?!openai:|model:)([^\W\d][\w.]*):(\w+)")
_GUARD = 'Put the line that starts it under `if __name__ == "__main__":`.'

_lock = threading.RLock()
_folders: set[Path] = set()
_cut_short: set[str] = set()


def split_spec(spec: str) -> tuple[Path, str] | None:
    """The absolute file of `FILE.py:REST` and the rest, or None where the spec names no file."""
    file, _, rest = spec.rpartition(":")
    if not file.endswith(".py"):
        file, rest = spec, ""
    return (Path(file).expanduser().absolute(), rest) if file.endswith(".py") else None


def split_module_spec(spec: str) -> tuple[str, str] | None:
    """The two halves of `package.module:name`, or None for any other spec."""
    match = None if split_spec(spec) else _MODULE_SPEC.fullmatch(spec)
    return (match[1], match[2]) if match else None


def source_file(spec: str) -> Path | None:
    """The file that a spec names, by its path or as a module."""
    if file := split_spec(spec):
        return file[0]
    if not (module := split_module_spec(spec)):
        return None
    with _importing(module[0]):
        found = importlib.util.find_spec(module[0])
    if found is None:
        raise UsageError(f"There is no module {module[0]}. Install it, or name its file: FILE.py:{module[1]}")
    return Path(found.origin) if found.origin and found.has_location else None


def in_running_script(spec: str) -> Any:
    """What a spec names in the very script that this process runs, which need not run again. Else None."""
    main, file = sys.modules["__main__"], source_file(spec)
    if file and (script := getattr(main, "__file__", None)) and Path(script).resolve() == file.resolve():
        return getattr(main, spec.rpartition(":")[2], None)
    return None


def is_library(module: str | None) -> bool:
    """Whether a module is Python's, ours or an installed one, and so not the user's own code."""
    if (module or "").partition(".")[0] in (*sys.builtin_module_names, "grpoctl"):
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None) if module != "__main__" else None
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages())
    return bool(file and (file.startswith(installed) or "site-packages" in Path(file).parts))


def read_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def load(path: Path, name: str, kind: str, source: bytes | None = None) -> Any:
    """The `kind` (class or function) called `name` in a file, or in an earlier `source` of that file."""
    module = _module(path, read_source(path) if source is None else source)
    if module.__name__ in _cut_short and name and not hasattr(module, name):
        raise UsageError(f"{path} starts a run before it defines {name}. {_GUARD}")
    if not name:
        own = _own(vars(module))
        raise UsageError(f"Name the {kind} after the file, as in {path.name}:{own[-1] if own else kind.upper()}")
    return _named(vars(module), name, kind, str(path))


def load_from_module(module: str, name: str, kind: str) -> Any:
    with _importing(module):
        try:
            imported = importlib.import_module(module)
        except RunRequested:
            if (file := source_file(f"{module}:{name}")) and "." not in module:  # A script, to be loaded as one.
                return load(file, name, kind)
            raise
    return _named({**vars(imported), name: getattr(imported, name, None)}, name, kind, module)


def _named(namespace: Mapping[str, Any], name: str, kind: str, where: str) -> Any:
    if not callable(namespace.get(name)):
        raise UsageError(f"{where}: {unknown(kind, name, _own(namespace))}")
    return namespace[name]


def _own(namespace: Mapping[str, Any]) -> list[str]:
    module = namespace["__name__"]
    return [key for key, value in namespace.items() if callable(value) and getattr(value, "__module__", "") == module]


@contextmanager
def _importing(module: str) -> Iterator[None]:
    """Add the working folder to the import path, as `python -m` would, but last."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        with loading():
            yield
    except UsageError:
        raise
    except RunRequested:
        raise UsageError(f"Importing {module} starts a run. {_GUARD}") from None
    except (Exception, SystemExit) as error:
        raise UsageError(f"Importing {module} raised {type(error).__name__}: {error}") from error


def _module(path: Path, source: bytes) -> ModuleType:
    # Never the file's own name, which may be `rewards` or `random`, or be shared with a file in another folder.
    name = "grpoctl_user_" + hashlib.sha256(bytes(path) + b"\0" + source).hexdigest()[:16]
    with _lock:
        if name in sys.modules:
            return sys.modules[name]
        module = sys.modules[name] = ModuleType(name)  # Dataclasses look their module up while it runs.
        module.__file__ = str(path)
        try:
            with loading(), _siblings_first(path.parent):
                exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except RunRequested:  # What it has defined so far stands.
            _cut_short.add(name)
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, KeyboardInterrupt):
                raise
            raise UsageError(_describe(error, path)) from error
        return module


@contextmanager
def _siblings_first(folder: Path) -> Iterator[None]:
    """Search a file's folder first, then leave it last: late imports work, and its `datasets.py` hides nothing."""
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
