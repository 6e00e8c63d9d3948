"""A project's files, and which of them are source."""

import functools
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from grpoctl import UsageError, content_id

MAX_MEGABYTES = 48

_TEST = re.compile(r"(^|/)(tests?/|(tests?|test_[^/]*|[^/]*_test)\.py$)")
_AUXILIARY = re.compile(r"(tools|scripts|docs?|examples|benchmarks)/")
_CONFIGURATION = re.compile(
    r"(^|/)(conftest\.py|(site|user)customize\.py|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml|[^/]*\.pth)$"
)
# History, bytecode and builds hold the solution. Hidden files also hold secrets.
_LEFT_OUT = re.compile(
    r"(^|/)(\.(?!pytest\.(ini|toml)$)|(__pycache__|node_modules|[^/]*\.egg-info)/)"
    r"|^(build|dist|htmlcov|site|docs/_build)/|(\.py[co]|\.orig|\.bak|~)$"
)


def is_test(path: str) -> bool:
    return _TEST.search(path) is not None


def is_configuration(path: str) -> bool:
    return _CONFIGURATION.search(path) is not None


def is_source(path: str) -> bool:
    return path.endswith(".py") and not (is_test(path) or is_configuration(path) or _AUXILIARY.match(path))


@dataclass(frozen=True)
class Project:
    """`libraries` are folders of installed dependencies."""

    files: Mapping[str, bytes]
    libraries: tuple[Path, ...] = ()

    @functools.cached_property
    def sources(self) -> list[str]:
        return [path for path in self.files if is_source(path)]

    @functools.cached_property
    def roots(self) -> list[str]:
        """The folders on the import path."""
        has_src = any(path.startswith("src/") for path in self.sources) and "src/__init__.py" not in self.files
        return ["src", "."] if has_src else ["."]

    @property
    def fingerprint(self) -> str:
        return content_id({path: hashlib.sha256(data).hexdigest() for path, data in self.files.items()})

    def module(self, path: str) -> str:
        inside = path.removeprefix(f"{self.roots[0]}/")
        return inside.removesuffix(".py").removesuffix("/__init__").replace("/", ".")

    def accepts(self, path: str) -> bool:
        """Whether a policy's change to this file is graded. A new top-level module is not: it could shadow another."""
        if not is_source(path):
            return False
        return path in self.files or any(str(folder) in self._packages for folder in PurePosixPath(path).parents)

    @functools.cached_property
    def _packages(self) -> set[str]:
        return {str(PurePosixPath(path).parent) for path in self.sources} - {*self.roots}


def read_folder(folder: Path, cache: Path | None = None) -> dict[str, bytes]:
    """The files that a policy may see. Links, virtual environments, grpoctl homes and `cache` are left out."""
    paths = sorted(_walk(folder, cache))
    if sum((folder / path).stat().st_size for path in paths) > MAX_MEGABYTES << 20:
        raise UsageError(f"{folder} holds over {MAX_MEGABYTES} MB. Give a copy without its data files, or its git URL.")
    return {path: (folder / path).read_bytes() for path in paths}


def _walk(folder: Path, cache: Path | None) -> Iterator[str]:
    for place, folders, names in os.walk(folder):
        here = Path(place)
        prefix = "" if here == folder else f"{here.relative_to(folder).as_posix()}/"
        if prefix and (_LEFT_OUT.search(prefix) or here == cache or {"pyvenv.cfg", "registry.db"} & {*names}):
            folders.clear()
            continue
        for name in names:
            if (here / name).is_file() and not (here / name).is_symlink() and not _LEFT_OUT.search(prefix + name):
                yield prefix + name
