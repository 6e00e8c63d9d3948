"""A container for each sandbox, by the docker or podman command."""

import shutil
import subprocess
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path

from ..core.env import Context
from ..core.errors import RunError, UsageError
from ..core.settings import SandboxSettings
from . import labels
from .supervised import IMAGE_COMMAND, WORKDIR, Layout, Supervised, launch

ENGINES = ("docker", "podman")
_working: set[str] = set()


def default_image(settings: SandboxSettings) -> str:
    """An image of the host's Python version, so that libraries installed on the host import."""
    return settings.image or f"docker.io/library/python:{sys.version_info.major}.{sys.version_info.minor}-slim"


def find_engine(candidates: Sequence[str]) -> str:
    """The first container engine that works: a docker client is often installed where no daemon runs."""
    faults = []
    for engine in sorted(candidates, key=lambda engine: engine not in _working):
        if shutil.which(engine) is None:
            faults.append(f"{engine} is not installed")
        elif engine in _working or (answer := _call(engine, "ps", "--quiet")).returncode == 0:
            _working.add(engine)
            return engine
        else:
            faults.append(f"`{engine} ps` failed ({' '.join(answer.stderr.split())[:200]})")
    raise UsageError(
        f"No container engine: {', and '.join(sorted(faults))}.\n"
        "Install one (sudo apt install podman; on macOS, brew install podman), or use --sandbox kubernetes. "
        "Tasks without an image also run on --sandbox bubblewrap or none."
    )


def open_container(
    context: Context, engine: str, image: str | None, workdir: str | None, libraries: Sequence[Path]
) -> Supervised:
    settings = context.sandbox
    name = f"grpoctl-{uuid.uuid4().hex[:16]}"
    mounts = {f"/opt/libraries/{index}": path for index, path in enumerate(libraries)}
    layout = Layout(workdir or WORKDIR, list(mounts), task_image=image is not None)
    command = [
        *(engine, "run", "--rm", "--interactive", "--name", name, "--label", labels.tag(context)),
        *_confinement(engine, settings),
        *(f"--volume={source}:{target}:ro" for target, source in mounts.items()),
        *settings.arguments,
        *("--entrypoint", IMAGE_COMMAND[0], "--", image or default_image(settings), *IMAGE_COMMAND[1:]),
        labels.tag(context),
    ]

    def remove(pid: int) -> None:
        labels.kill_family(pid)
        _remove(engine, [name])

    return Supervised(launch(command, None, remove), layout, settings)


def _confinement(engine: str, settings: SandboxSettings) -> list[str]:
    arguments = ["--network=none", "--hostname=sandbox", "--user=0", "--log-driver=none", "--init=false"]
    arguments += ["--security-opt=no-new-privileges", "--cap-drop=ALL"]
    arguments += ["--cap-add=CHOWN", "--cap-add=DAC_OVERRIDE", "--cap-add=FOWNER"]
    # The supervisor keeps the limits themselves, and scores a breach. These are backstops, with room for it to act.
    arguments += [f"--memory={2 * settings.memory_mb + 256}m", f"--pids-limit={2 * settings.processes}"]
    if engine == "podman":
        arguments += ["--http-proxy=false", "--no-hosts"]
    return arguments + ([f"--runtime={settings.runtime}"] if settings.runtime else [])


def remove_containers(context: Context, engine: str) -> None:
    listing = _call(engine, "ps", "--all", "--quiet", "--filter", f"label={labels.tag(context)}")
    if listing.returncode != 0:
        raise RunError(f"`{engine} ps` failed: {listing.stderr.strip()}")
    if names := listing.stdout.split():
        _remove(engine, names)


def _remove(engine: str, names: list[str]) -> None:
    # Without --time, podman waits 10 s for a SIGTERM that process 1 never gets.
    _call(engine, "rm", "--force", "--volumes", *(["--time=0"] if engine == "podman" else []), *names)


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120, start_new_session=True
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))
