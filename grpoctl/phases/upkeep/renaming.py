"""`rename`: another name for a run, wherever the home holds the old one."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.errors import UsageError
from ...core.scrubbing import scrubbed
from ...core.seeds import content_id
from ...registry.episodes import EpisodeStore
from ...registry.files import shown_status
from ...registry.home import Home, open_home
from ...registry.links import dependants, relinked
from ...registry.moving import hold_still, moving, rename_run
from ...registry.runs import TRAINING_KINDS, Run, all_runs, check_name, get_run, set_columns, taken_names

COLUMNS = ("env", "model", "parent", "settings", "provenance", "result", "error")


def rename(old: str, new: str) -> dict[str, Any]:
    """Give a run another name. `followed` lists the runs that build on it, none of which may be live."""
    with open_home() as home, ExitStack() as locks:
        home.require_writable("rename")
        with moving(home):
            run, runs = get_run(home, old), {run.name: run for run in all_runs(home)}
            _require_free(home, old, new)
            if shown_status(home, run) == "missing":
                raise UsageError(f"{home.folder(old)} is gone. Put it back first, or: grpoctl rm {old}")
            children = dependants(home, runs.values(), run)
            for child in children:
                _refuse_if_its_base(home, child, old)
            for before in runs.values():  # Not only children: a rescore of a rescore has pinned the name too.
                after = _repinned(home, before, runs, old, new)
                changed = {key: value for key in COLUMNS if (value := getattr(after, key)) != getattr(before, key)}
                if changed or before.name == old or before in children:
                    hold_still(home, before, locks)
                if changed:
                    set_columns(home, before.name, **changed)
            rename_run(home, run, new)
    return {"run": new, "was": old, "followed": [child.name for child in children]}


def _require_free(home: Home, old: str, new: str) -> None:
    if new != old and new.lower() == old.lower():
        return
    if new.lower() in taken_names(home):
        raise UsageError(f"There is a run named {new}. Choose another name.")
    check_name(home, new)


def _refuse_if_its_base(home: Home, child: Run, old: str) -> None:
    """A checkpoint's files are hashed, and so is all that started from them, so they cannot follow."""
    base = Path(child.settings["model"]["name"] or "")
    if child.kind in TRAINING_KINDS and base.is_relative_to(home.folder(old)):
        raise UsageError(
            f"{old} cannot be renamed: the checkpoints of {child.name} name {base} as their base model. "
            f"Keep the name, or first: grpoctl rm {child.name}"
        )


def _repinned(home: Home, run: Run, runs: dict[str, Run], old: str, new: str) -> Run:
    """The relinked run. A `rescore` has pinned its source's result, and names are part of that."""
    after, pins = relinked(home, run, old, new), dict(run.provenance.get("pins", {}))
    if not (pinned := pins.pop(f"episodes:{run.parent}", None)):
        return after
    source, count = runs[run.parent or ""], EpisodeStore(home, run.parent or "").count()
    if pinned == content_id(scrubbed([count, source.result])):
        pinned = content_id(scrubbed([count, relinked(home, source, old, new).result]))
    return replace(after, provenance=after.provenance | {"pins": pins | {f"episodes:{after.parent}": pinned}})
