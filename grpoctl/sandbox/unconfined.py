"""No sandbox: a temporary folder, a clean environment and the limits, but all of the user's rights."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..core.env import Context
from . import labels
from .inside import files
from .supervised import PYTHON_ARGUMENTS, Layout, Supervised, launch


def open_unconfined(context: Context, libraries: Sequence[Path]) -> Supervised:
    root = str(Path(tempfile.mkdtemp(prefix=_prefix(context))).resolve())
    layout = Layout(f"{root}/work", [str(path) for path in libraries], temporary=f"{root}/tmp", root=root)

    def remove(pid: int) -> None:
        labels.kill_family(pid)
        files.remove(root)

    command = [sys.executable, *PYTHON_ARGUMENTS, labels.tag(context)]
    return Supervised(launch(command, {"GRPOCTL_OWNER": labels.label(context)}, remove), layout, context.sandbox)


def remove_folders(context: Context) -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_prefix(context)}*"):
        files.remove(str(folder))


def _prefix(context: Context) -> str:
    return f"grpoctl-{labels.label(context)}-"
