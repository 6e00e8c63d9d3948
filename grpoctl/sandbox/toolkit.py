"""A cached folder that holds pytest, what it needs, and none of the user's other packages."""

import compileall
import functools
import py_compile
import shutil
import sys
import threading
import uuid
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from ..core.seeds import content_id

_building = threading.Lock()


@functools.cache
def _distributions() -> dict[str, metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    pending = ["pytest"]
    while pending:
        distribution = metadata.distribution(pending.pop())
        found[f"{distribution.name}=={distribution.version}"] = distribution
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                pending.append(requirement.name)
    return found


def pytest_folder(cache: Path) -> Path:
    with _building:
        name = content_id(sorted(_distributions()), sys.implementation.cache_tag)
        folder = cache.resolve() / f"pytest-{name}"
        if not folder.is_dir():
            draft = folder.with_name(f"{folder.name}.{uuid.uuid4().hex}")
            try:
                _fill(draft)
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # Else another process got there first.
                    raise
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return folder


def _fill(folder: Path) -> None:
    for distribution in _distributions().values():
        if distribution.read_text("RECORD") is None:  # A system's package manager leaves no list of files.
            package = Path(str(distribution.locate_file(distribution.name.lower())))
            for name in ("pytest", "_pytest") if package.name == "pytest" else (package.name,):
                shutil.copytree(package.with_name(name), folder / name, ignore=shutil.ignore_patterns("*.pyc"))
            continue
        for file in distribution.files or ():
            if file.parts[0] != ".." and file.suffix != ".pyc" and file.name != "direct_url.json":
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(str(file.locate()), folder / file)
    # Unchecked bytecode stays valid when the folder is copied into a pod, where its files get new times.
    mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(folder, ddir="", quiet=2, invalidation_mode=mode)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
