"""What the supervisor does once, before any of the policy's code runs."""

from __future__ import annotations

import os
import sys

from . import files

PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 4, 15, 36


def protect(user: int | None) -> None:
    """Become `user`, adopt orphans, and close this process's memory and pipes to the code that it runs."""
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    if sys.platform == "linux":
        import ctypes

        prctl = ctypes.CDLL(None).prctl
        prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
        prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        prctl(PR_SET_NAME, b"supervisor", 0, 0, 0)  # Out of the way of `pkill python`.


def virtual_environment(folder: str, libraries: list[str]) -> str:
    """Make a Python that imports the standard library and `libraries` alone, even under -I, and give its path."""
    real = os.path.realpath(sys.executable)
    version = f"python{sys.version_info[0]}.{sys.version_info[1]}"
    paths = "".join(f"import site; site.addsitedir({path!r})\n" for path in libraries)
    files.write(
        folder,
        {
            "pyvenv.cfg": f"home = {os.path.dirname(real)}\ninclude-system-site-packages = false\n".encode(),
            f"lib/{version}/site-packages/libraries.pth": paths.encode(),
        },
    )
    os.mkdir(f"{folder}/bin")
    for name in ("python", "python3"):
        os.symlink(real, f"{folder}/bin/{name}")
    return f"{folder}/bin/python"


def environment(temporary: str, python: str | None, libraries: list[str]) -> dict[str, str]:
    """The variables of every command: the image's own, if there is an image, and ours."""
    # Docker copies the host's proxy addresses, passwords included, into each container.
    variables = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    variables.setdefault("PATH", "/usr/local/bin:/usr/bin:/bin")
    # Maths libraries start a thread for each of the host's cores, which can pass the process limit.
    variables.update(TMPDIR=temporary, LANG="C.UTF-8", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    if python:
        variables.update(HOME=temporary, PATH=f"{os.path.dirname(python)}:{variables['PATH']}", PYTHONHASHSEED="0")
    elif libraries:
        variables["PYTHONPATH"] = ":".join([*libraries, *filter(None, [variables.get("PYTHONPATH")])])
    return variables
