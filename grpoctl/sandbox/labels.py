"""Every sandbox carries its run's label, and a run notes which back ends it used, so that clean-up can find them."""

import contextlib
from pathlib import Path

import psutil

from ..core.env import Context
from ..core.seeds import content_id

KEY = "grpoctl-owner"


def label(context: Context) -> str:
    """A hash of the owner, which is a valid label, name and path whatever the owner is."""
    return content_id(context.owner)


def tag(context: Context) -> str:
    """The label as it appears on a local supervisor's command line."""
    return f"{KEY}={label(context)}"


def notes(context: Context) -> Path:
    """A folder with a file for each back end that the run has used."""
    return context.cache / "sandboxes" / label(context)


def note(context: Context, kind: str) -> None:
    notes(context).mkdir(parents=True, exist_ok=True)
    (notes(context) / kind).touch()


def kill_family(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (*parent.children(recursive=True), parent):
            with contextlib.suppress(psutil.Error):
                process.kill()


def kill_tagged(context: Context) -> None:
    """End the run's local supervisors, and unconfined processes that have lost theirs."""
    argument, value = tag(context), label(context)
    for process in psutil.process_iter(["cmdline", "environ"]):
        tagged = (process.info["cmdline"] or [""])[-1] == argument
        if tagged or (process.info["environ"] or {}).get("GRPOCTL_OWNER") == value:
            kill_family(process.pid)
