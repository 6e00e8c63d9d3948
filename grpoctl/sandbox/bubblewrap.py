"""Bubblewrap: new namespaces around an empty file system in memory, with the host's Python laid in read-only."""

import functools
import os
import re
import secrets
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from ..core.env import Context
from ..core.errors import RunError, UsageError
from . import labels
from .supervised import MB, PYTHON_ARGUMENTS, WORKDIR, Layout, Supervised, launch

PREFIX = "/opt/python"
OTHERS = "Or use --sandbox docker, podman or kubernetes, or --sandbox none to run the policy's code unconfined."
CAP_SYS_ADMIN = 21


def open_bubblewrap(context: Context, workdir: str | None, libraries: Sequence[Path]) -> Supervised:
    program = shutil.which("bwrap")
    if program is None:
        raise UsageError(f"bubblewrap is not installed. On Linux: sudo apt install bubblewrap (or dnf).\n{OTHERS}")
    mounts = {f"/opt/libraries/{index}": path for index, path in enumerate(libraries)}
    binds = {**_interpreter(), **mounts}
    # Root is exempt from RLIMIT_NPROC even in a user namespace, so a root's sandbox becomes a user of its own.
    as_stranger = _is_real_root() and all(path.stat().st_mode & 0o004 for path in binds.values())
    layout = Layout(
        workdir or WORKDIR,
        list(mounts),
        user=(1 << 30) + secrets.randbelow(1 << 29) if as_stranger else None,
        own_process_count=as_stranger or _kernel() >= (5, 14),
    )
    command = [
        program,
        *_namespaces(program, as_stranger),
        *_file_system(program, context.sandbox.disk_mb * MB, layout.workdir, binds),
        *("--setenv", "LD_LIBRARY_PATH", f"{PREFIX}/lib", f"{PREFIX}/bin/python3", *PYTHON_ARGUMENTS),
        labels.tag(context),
    ]
    link = launch(command, {}, labels.kill_family)
    try:
        return Supervised(link, layout, context.sandbox)
    except RunError as error:
        if re.search("namespace|uid map|not permitted", str(error)):
            raise UsageError(f"{error}\nAllow unprivileged user namespaces on this machine. {OTHERS}") from error
        raise


def _namespaces(program: str, as_stranger: bool) -> list[str]:
    # Not --die-with-parent: that follows the thread that opened the sandbox. The supervisor ends with its link.
    arguments = ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    arguments += ["--as-pid-1", "--hostname", "sandbox", "--chdir", "/", "--cap-drop", "ALL"]
    if as_stranger:
        return [*arguments, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    return [*arguments, "--unshare-user", *(["--disable-userns"] if "--disable-userns" in _help(program) else [])]


def _file_system(program: str, size: int, workdir: str, binds: dict[str, Path]) -> list[str]:
    arguments = ["--size", str(size)] if "--size" in _help(program) else []
    arguments += ["--tmpfs", "/", "--proc", "/proc"]
    # Bubblewrap would make missing parents for their owner alone.
    parents = {str(parent) for target in (*binds, workdir) for parent in Path(target).parents} - {"/"}
    for folder in sorted({"/dev", *parents}):
        arguments += ["--dir", folder]
    for folder in ("/tmp", "/dev/shm", workdir):
        arguments += ["--dir", folder, "--chmod", "0777", folder]
    for device in ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"):
        arguments += ["--dev-bind", device, device]
    for name, target in (("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")):
        arguments += ["--symlink", f"/proc/self/fd{target}", f"/dev/{name}"]
    for target, source in binds.items():
        arguments += ["--ro-bind", str(source), target]
    for folder in _installed_packages():
        arguments += ["--tmpfs", folder, "--remount-ro", folder]
    return arguments


@functools.cache
def _interpreter() -> dict[str, Path]:
    """Python, a shell and their libraries, by their paths inside. Python moves, as it often lives in the home."""
    standard = Path(sysconfig.get_path("stdlib"))
    binds = {f"{PREFIX}/bin/python3": Path(sys.executable).resolve(), "/bin/sh": Path("/bin/sh")}
    if Path(sys.base_prefix) != Path("/usr"):
        binds[f"{PREFIX}/{sys.platlibdir}"] = standard.parent  # Its own shared libraries are here.
    binds[f"{PREFIX}/{sys.platlibdir}/{standard.name}"] = standard
    libc = re.search(r"(/\S+)/(libc[.-]|ld-musl)[^/\n]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    system = [Path(libc[1] if libc else "/usr/lib"), *Path("/").glob("lib*/ld-*.so*"), Path("/usr/share/zoneinfo")]
    return binds | {str(path): path for path in system if path.exists()}


@functools.cache
def _installed_packages() -> list[str]:
    """The folders in `_interpreter` that could hold an installed copy of a task's solution."""
    patterns = ("*-packages", "python*/*-packages")
    return sorted(
        {
            f"{target}/{found.relative_to(source)}"
            for target, source in _interpreter().items()
            for pattern in patterns
            for found in source.glob(pattern)
            if found.resolve() == source.resolve() / found.relative_to(source)
        }
    )


@functools.cache
def _help(program: str) -> str:
    return subprocess.run([program, "--help"], capture_output=True, text=True, start_new_session=True).stdout


@functools.cache
def _is_real_root() -> bool:
    """Whether this process can make namespaces without a user namespace, and become any user."""
    capabilities = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    privileged = capabilities is not None and bool(int(capabilities[1], 16) >> CAP_SYS_ADMIN & 1)
    return os.geteuid() == 0 and privileged and "4294967295" in Path("/proc/self/uid_map").read_text()


def _kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
