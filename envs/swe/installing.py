"""Installing what a project's tests need into a folder, without the project itself."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from grpoctl import UsageError

from .project import Project

TEST_GROUPS = ("test", "tests", "testing")
REQUIREMENTS = (
    "requirements.txt",
    "requirements-test.txt",
    "requirements_test.txt",
    "test-requirements.txt",
    "requirements/test.txt",
    "tests/requirements.txt",
)


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)


def install(project: Project, extra: Sequence[str], libraries: Path, scratch: Path) -> dict[str, bytes]:
    """Fill `libraries`, and return the files that the project's build adds to its packages, such as `_version.py`.

    pip builds the project too: only so are the dependencies of a `setup.py` known, and does a dependency that
    depends on the project not bring in a released copy of it.
    """
    libraries.mkdir()
    wanted = [*_requirements(project), *extra]
    if not wanted:
        return {}
    write_folder(scratch, project.files)
    # The copy has no git history to take a version from.
    version = {} if "PKG-INFO" in project.files else {"SETUPTOOLS_SCM_PRETEND_VERSION": "9999"}
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-input", "--disable-pip-version-check"]
    done = subprocess.run(
        [*command, "--target", str(libraries), *wanted],
        cwd=scratch,
        env=os.environ | version,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode != 0:
        lines = done.stderr.strip().splitlines()
        why = next((line.strip() for line in reversed(lines) if "error" in line.lower()), "".join(lines[-1:]))
        raise UsageError(f"pip could not install the project's dependencies: {why}\nCheck that `pip install .` works.")
    shutil.rmtree(libraries / "bin", ignore_errors=True)
    return _take_out(project, libraries, scratch)


def _requirements(project: Project) -> list[str]:
    try:
        table = tomllib.loads(project.files.get("pyproject.toml", b"").decode("utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"The project's pyproject.toml is not valid TOML: {error}") from error
    buildable = "setup.py" in project.files or "project" in table or "build-system" in table
    groups = table.get("dependency-groups", {})
    return [
        *([f".[{','.join(TEST_GROUPS)}]"] if buildable else []),
        *(item for name in TEST_GROUPS for item in groups.get(name, ()) if isinstance(item, str)),
        *(f"--requirement={name}" for name in REQUIREMENTS if name in project.files),
    ]


def _take_out(project: Project, libraries: Path, scratch: Path) -> dict[str, bytes]:
    """Delete the project's installed code. Its metadata stays, for `importlib.metadata.version`."""
    built = {}
    prefix = "src/" if "src" in project.roots else ""
    packages = {path.removeprefix(prefix).partition("/")[0] for path in project.sources}
    for distribution in metadata.distributions(path=[str(libraries)]):
        if json.loads(distribution.read_text("direct_url.json") or "{}").get("url") != scratch.as_uri():
            continue
        for file in distribution.files or ():
            top, installed = file.parts[0], libraries / file
            if top == ".." or (top.endswith(".dist-info") and file.name != "direct_url.json"):
                continue
            if top in packages and file.suffix != ".pyc":
                built[f"{prefix}{file}"] = installed.read_bytes()
            installed.unlink(missing_ok=True)
    for folder in sorted(filter(Path.is_dir, libraries.rglob("*")), reverse=True):
        if not any(folder.iterdir()):
            folder.rmdir()
    return {path: data for path, data in built.items() if path not in project.files}
