"""Sandboxes that work on this machine. No image is pulled: they are made from the host's own programs."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import uuid
from pathlib import Path

import pytest

from grpoctl import Context
from grpoctl.core.settings import SandboxSettings
from grpoctl.sandbox.choose import remove_leftovers

PROGRAMS = "sh bash cat cp env find git grep head ln ls mkdir mv realpath rm sed sleep tail touch"
# Some virtual machines forbid podman's default limits and its default runtime's cgroup layout.
PODMAN = {"runtime": "runc", "arguments": ["--ulimit", "nofile=1024:1024", "--ulimit", "nproc=1024:1024"]}
UNUSED = {"site-packages", "dist-packages", "test", "idlelib", "tkinter", "ensurepip", "lib2to3", "pydoc_data"}


def require(*programs):
    for program in programs:
        if shutil.which(program) is None:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{program} is missing: run .ci/system")


def podman(*arguments):
    done = subprocess.run(["podman", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def import_image(name, add, changes=()):
    """The tag of an image of Python, a few programs and what `add(tar)` puts in. `name` must change with `add`."""
    require("podman", "runc", "git")
    recipe = Path(__file__).read_text() + sys.version
    tag = f"localhost/grpoctl-test-{name}:{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if subprocess.run(["podman", "image", "exists", tag]).returncode != 0:
        with tempfile.NamedTemporaryFile(suffix=".tar") as file:
            with tarfile.open(file.name, "w", dereference=True) as tar:
                _add_system(tar)
                add(tar)
            changes = ["ENV PATH=/usr/local/bin:/bin", "ENV LD_LIBRARY_PATH=/usr/local/lib", *changes]
            podman("import", *(f"--change={change}" for change in changes), file.name, tag)
    return tag


def _add_system(tar):
    standard = Path(sysconfig.get_path("stdlib"))
    programs = {f"bin/{name}": shutil.which(name) for name in PROGRAMS.split()}
    programs["usr/local/bin/python3"] = os.path.realpath(sys.executable)
    linked = subprocess.run(["ldd", *programs.values(), *standard.glob("lib-dynload/*.so")], capture_output=True).stdout
    for path in set(re.findall(r"(/\S+) \(0x", linked.decode())):
        programs[path[1:] if "/ld-" in path else f"usr/local/lib/{Path(path).name}"] = path
    for name, path in programs.items():
        tar.add(path, name)

    def wanted(member):
        name = Path(member.name).name
        return None if name in UNUSED or name.startswith("config-") or ".opt-" in name else member

    tar.add(standard, f"usr/local/{sys.platlibdir}/{standard.name}", filter=wanted)
    for name in ("tmp", "root", "etc"):
        folder = tarfile.TarInfo(name)
        folder.type, folder.mode = tarfile.DIRTYPE, 0o1777
        tar.addfile(folder)


@functools.cache
def working_settings(kind):
    if kind == "podman":
        return SandboxSettings(kind=kind, image=import_image("python", lambda tar: None), **PODMAN)
    if kind == "bubblewrap":
        require("bwrap")
    return SandboxSettings(kind=kind)


@pytest.fixture(scope="session", params=["bubblewrap", "podman"])
def sandbox_settings(request):
    """Settings that work here. For one kind: `parametrize("sandbox_settings", ["podman"], indirect=True)`."""
    return working_settings(request.param)


@pytest.fixture(scope="session")
def build_image():
    return import_image


@pytest.fixture(scope="session")
def sandbox_cache(tmp_path_factory):
    """Share it as `Context.cache`, so that pytest is copied and compiled once."""
    return tmp_path_factory.mktemp("sandbox-cache")


@pytest.fixture
def sandbox_context(sandbox_settings, sandbox_cache):
    context = Context(owner=uuid.uuid4().hex, cache=sandbox_cache, sandbox=sandbox_settings)
    yield context
    remove_leftovers(context)
