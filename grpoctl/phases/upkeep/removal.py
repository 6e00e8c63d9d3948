"""`rm`: forgetting runs that nothing else needs."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from ...core.env import Context
from ...core.errors import UsageError
from ...core.layers import parse
from ...core.mixture import sources_of
from ...registry.episodes import EpisodeStore
from ...registry.files import remove, size, stored_files
from ...registry.home import Home, open_home
from ...registry.images import unused_images
from ...registry.links import dependants, links
from ...registry.moving import delete_run, hold_still, moving
from ...registry.pushes import read_pushes
from ...registry.runs import Run, all_runs, get_run
from ...sandbox.choose import remove_leftovers


def rm(run: str, *others: str, yes: bool = True) -> dict[str, Any]:
    """Remove runs, all or none, with their episodes, metrics and folders. With `yes=False`, only say what would go.

    A run that is live is refused, and so is one that another builds on, unless that is named too.
    """
    with open_home() as home, ExitStack() as locks:
        home.require_writable("rm")
        with moving(home):
            runs = [get_run(home, name) for name in dict.fromkeys((run, *others))]
            for each in runs:
                hold_still(home, each, locks)
            _refuse_if_needed(home, runs)
            described = [_described(home, each) for each in runs]
            for each in runs if yes else []:
                delete_run(home, each)
        for each in runs if yes else []:
            remove(home.aside / each.owner)
            for settings in sources_of(parse(each.settings)).values():  # A killed run's may still be running.
                remove_leftovers(Context(each.owner, home.cache, sandbox=settings.sandbox))
        if yes and all(other.status != "running" for other in all_runs(home)):  # Or else `gc` frees them later.
            for image in unused_images(home):
                remove(image)
    return {"removed": yes, "bytes": sum(item["bytes"] for item in described), "runs": described}


def _refuse_if_needed(home: Home, runs: Sequence[Run]) -> None:
    everything, whole, reasons = all_runs(home), [*runs], []
    for run in whole:  # It grows, to take in those that build on them in turn.
        for child in dependants(home, everything, run):
            if child.name not in (each.name for each in whole):
                whole.append(child)
                reasons.append(f"{run.name} is needed: {child.name} {next(links(home, child, run))}.")
    if reasons:
        names = " ".join(run.name for run in whole)
        raise UsageError(f"{reasons[0]}\nTo remove it with all that builds on it: grpoctl rm {names}")


def _described(home: Home, run: Run) -> dict[str, Any]:
    folder = home.folder(run.name)
    return {
        "name": run.name,
        "kind": run.kind,
        "folder": str(folder),
        "bytes": size(folder) if folder.exists() and not folder.is_symlink() else 0,  # Of a link, only that goes.
        "episodes": EpisodeStore(home, run.name).count(),
        "checkpoints": sum(stored.path.exists() for stored in stored_files(home, run.name, "checkpoint")),
        "pushed_to": list(dict.fromkeys(push.repo for push in read_pushes(home, run.name))),
    }
