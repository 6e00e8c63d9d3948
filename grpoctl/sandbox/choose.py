"""Opening the sandbox that the settings ask for, and removing what a run left behind."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from ..core.env import Context
from ..core.errors import RunError, UsageError
from . import labels
from .base import Sandbox
from .bubblewrap import open_bubblewrap
from .container import ENGINES, find_engine, open_container, remove_containers
from .pods import open_pod, remove_pods
from .toolkit import pytest_folder
from .unconfined import open_unconfined, remove_folders


def open_sandbox(
    context: Context,
    image: str | None = None,
    workdir: str | None = None,
    libraries: Sequence[Path] = (),
    confined: bool = True,
) -> Sandbox:
    """A new sandbox, which is also a context manager.

    Without `image`, its Python imports the standard library, pytest and `libraries` (host folders of installed
    packages), and nothing else. `--sandbox none` ignores `workdir`, so use the sandbox's own attribute.
    `confined=False` keeps only the limits and the clean-up, as `--sandbox none` does. It is not for a policy's code.
    """
    kind: str = context.sandbox.kind if confined else "none"
    if kind in ENGINES or (kind == "auto" and image):
        kind = find_engine(ENGINES if kind == "auto" else [kind])
    elif kind == "auto":
        kind = "bubblewrap"
    if image and kind in ("bubblewrap", "none"):
        raise UsageError(f"--sandbox {kind} cannot run the image {image}. Use --sandbox docker, podman or kubernetes.")
    folders = [Path(path).resolve(strict=True) for path in libraries]
    if image is None:
        folders.append(pytest_folder(context.cache))
    labels.note(context, kind)
    if kind == "bubblewrap":
        return open_bubblewrap(context, workdir, folders)
    if kind == "none":
        if confined:
            warnings.warn("--sandbox none: the policy's code runs with your rights, files and network.", stacklevel=1)
        return open_unconfined(context, folders)
    if kind == "kubernetes":
        return open_pod(context, image, workdir, folders)
    return open_container(context, kind, image, workdir, folders)


def remove_leftovers(context: Context) -> None:
    """Remove every process, container, pod and folder of `context.owner`. What cannot be reached gives a warning."""
    notes = labels.notes(context)
    if not notes.is_dir():
        return
    labels.kill_tagged(context)
    for note in list(notes.iterdir()):
        try:
            if note.name in ENGINES:
                remove_containers(context, note.name)
            elif note.name == "kubernetes":
                remove_pods(context)
            elif note.name == "none":
                remove_folders(context)
        except (RunError, UsageError, OSError) as error:
            warnings.warn(f"This run's sandboxes ({note.name}) may not all be removed. {error}", stacklevel=1)
        else:
            note.unlink(missing_ok=True)
    if not any(notes.iterdir()):
        notes.rmdir()
