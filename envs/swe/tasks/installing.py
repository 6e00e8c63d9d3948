"""Installing what a project's tests need into a folder, without the project itself.

The project is built in a sandbox. On the host pip only fetches and unpacks wheels, which runs none of their code.
"""

import email
import io
import json
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from grpoctl import Context, UsageError, open_sandbox

from ..programs import command
from .project import Project
from .requirements import by_name, for_tests, pyproject

BUILD_SECONDS = 900
OUTPUT = ".built"


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)


def install(
    project: Project, given: Sequence[str], libraries: Path, scratch: Path, context: Context
) -> dict[str, bytes]:
    """Fill `libraries`, and return the files that the project's build adds to its packages, such as `_version.py`."""
    wanted, extras = for_tests(project, given)
    if not ("setup.py" in project.files or {"project", "build-system"} & {*pyproject(project)}):
        _pip(wanted, libraries)
        return {}
    wheel = _build(project, scratch, context)
    metadata = {path.partition("/")[2]: data for path, data in wheel.items() if re.match(r"[^/]*\.dist-info/", path)}
    stand_in, info = _stand_in(metadata["METADATA"], scratch)
    _pip([f"{stand_in}[{','.join(extras)}]", *wanted], libraries)
    (libraries / info / "direct_url.json").unlink()  # It names a folder of the host.
    write_folder(libraries / info, metadata)  # For `importlib.metadata`.
    prefix = "src/" if "src" in project.roots else ""
    packages = {path.removeprefix(prefix).partition("/")[0] for path in project.sources}
    built = {prefix + path: data for path, data in wheel.items() if path.partition("/")[0] in packages}
    return {path: data for path, data in built.items() if path not in project.files}


def _build(project: Project, scratch: Path, context: Context) -> dict[str, bytes]:
    """The files of the project's wheel. Only a build tells the dependencies of a `setup.py`."""
    system = pyproject(project).get("build-system", {})
    request = {
        "backend": system.get("build-backend", "setuptools.build_meta:__legacy__"),
        "path": system.get("backend-path", []),
        "folder": OUTPUT,
    }
    # The copy has no git history to take a version from.
    version = {} if "PKG-INFO" in project.files else {"SETUPTOOLS_SCM_PRETEND_VERSION": "9999"}

    def call(hook: str, tools: Path) -> bytes:
        with open_sandbox(context, libraries=[tools]) as sandbox:
            sandbox.write(project.files)
            env = version | {"BUILD_REQUEST": json.dumps(request | {"hook": hook})}
            done = sandbox.run(command(sandbox, "build"), BUILD_SECONDS, env)
            made = sandbox.read(OUTPUT)
        if done.status != 0 or len(made) != 1:
            raise UsageError(
                f"The project did not build in the sandbox: {_last_error(done.output)}\n"
                "There is no network there. For a compiler, use --sandbox docker with --set sandbox.image=IMAGE."
            )
        return made.popitem()[1]

    needed = by_name(system.get("requires", ["setuptools"]))
    tools = _pip(needed, scratch / "tools")
    if more := by_name(call("get_requires_for_build_wheel", tools).decode().splitlines()):
        tools = _pip([*needed, *more], scratch / "more-tools")
    with zipfile.ZipFile(io.BytesIO(call("build_wheel", tools))) as wheel:
        # The project chose these names, and they become paths on the host.
        return {name: wheel.read(name) for name in wheel.namelist() if not {"", ".."} & {*name.split("/")}}


def _stand_in(metadata: bytes, folder: Path) -> tuple[Path, str]:
    """A wheel with the project's name and dependencies but no code, and its metadata's folder.

    With it, a dependency that depends on the project does not bring in a released copy.
    """
    fields = email.message_from_string(metadata.decode(errors="replace"))
    name, version = re.sub(r"[\W_]+", "_", fields["Name"]), re.sub(r"[^\w.!+]", "_", fields["Version"])
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Provides-Extra: {extra}" for extra in fields.get_all("Provides-Extra", []) if extra.isprintable()]
    lines += [f"Requires-Dist: {requirement}" for requirement in by_name(fields.get_all("Requires-Dist", []))]
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{info}/METADATA", "\n".join(lines))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path, info


def _pip(wanted: Sequence[str], target: Path) -> Path:
    target.mkdir(parents=True)
    if not wanted:
        return target
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-input", "--disable-pip-version-check"]
    # In an empty folder, no file can pass for a requirement or for a module of pip.
    with tempfile.TemporaryDirectory() as empty:
        done = subprocess.run(
            [*pip, "--only-binary=:all:", "--target", str(target), *wanted],
            cwd=empty,
            capture_output=True,
            text=True,
            errors="replace",
        )
    if done.returncode != 0:
        raise UsageError(
            f"pip could not install the project's dependencies: {_last_error(done.stderr)}\n"
            "Only wheels are installed. Make a missing one with `pip wheel -w FOLDER NAME`, "
            "and set PIP_FIND_LINKS to that folder's full path."
        )
    shutil.rmtree(target / "bin", ignore_errors=True)
    return target


def _last_error(output: str) -> str:
    lines = output.strip().splitlines()
    return next((line.strip() for line in reversed(lines) if "error" in line.lower()), "".join(lines[-1:]))
