"""`push`: a run's checkpoint with its card, and optionally its episodes, on the Hub."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import get_token

from ...core.errors import RunError, UsageError
from ...core.progress import log
from ...registry.home import Home, open_home
from ...registry.pushes import Push, record_push
from ...registry.runs import Run, latest_trained, now
from ...reporting.card import Place
from . import hub
from .bundle import Files, episode_files, find_weights, identity, title, weight_files
from .privacy import transcript_filter


def push(
    ref: str | None = None,
    *,
    repo: str | None = None,
    space: str | None = None,
    episodes: bool = False,
    public: bool = False,
    force: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Push `ref`, by default the latest finished training run, to `repo`, by default USER/MODEL-ENV-RUN.

    `space` is OWNER/NAME[/FOLDER], in place of `repo`. `episodes` adds the data set of the same name plus -episodes.
    `force` overwrites what this run did not push. `dry_run` only reads from the Hub, and works without a login.
    """
    if repo and space:
        raise UsageError("--repo and --space both say where to push. Give one of them.")
    with open_home() as home, tempfile.TemporaryDirectory() as scratch:
        if not dry_run:
            home.require_writable("a push, to record its commit,")
        weights = find_weights(home, ref or _latest(home))
        run, step = weights.source.run, weights.source.step
        if run is None or step is None:
            raise UsageError(f"{ref} is no run's checkpoint. Upload a folder as it is with `hf upload`.")
        user = _user(dry_run)
        place = _place(run, repo, space, user or "USER")
        bundles = {place: weight_files(home, weights, place)}
        if episodes:
            hide = transcript_filter(home, run, get_token())
            bundles[_episodes_place(place)] = episode_files(home, run, place, hide, Path(scratch))
        # Every refusal comes before any upload.
        targets = [hub.inspect(p, identity(run), public, force) if user else hub.Target(p, not public) for p in bundles]
        first, *rest = (_send(home, run, step, target, bundles[target.place], dry_run) for target in targets)
    return {"run": run.name, "checkpoint": step, "dry_run": dry_run, **first, "episodes": rest[0] if rest else None}


def check_before_training(repo: str | None, public: bool) -> None:
    """Refuse now what would stop the push of a run that is yet to begin."""
    user = hub.logged_in_user()
    if repo:
        hub.inspect(hub.parse_place(repo, "model", user), None, public, force=False)


def _latest(home: Home) -> str:
    if not (run := latest_trained(home)):
        raise UsageError("No training run has finished. Train one, or name a checkpoint: grpoctl push RUN@STEP --hub")
    return run.name


def _user(dry_run: bool) -> str | None:
    try:
        return hub.logged_in_user()
    except (UsageError, RunError) as error:
        if not dry_run:
            raise
        log.warning(f"{error} This dry run cannot tell whether the repository is free.")
        return None


def _place(run: Run, repo: str | None, space: str | None, user: str) -> Place:
    if not space:
        return hub.parse_place(repo or title(run), "model", user)
    place = hub.parse_place(space, "space", user)
    return replace(place, folder=place.folder or title(run))  # The README at the top of a Space configures it.


def _episodes_place(weights: Place) -> Place:
    owner, _, name = str(replace(weights, repo_type="model")).partition("/")
    return Place(f"{owner}/{name.replace('/', '-')[-87:].lstrip('-.')}-episodes", "dataset")


def _send(home: Home, run: Run, step: int, target: hub.Target, files: Files, dry_run: bool) -> dict[str, Any]:
    place, commit, url = target.place, None, None
    if not dry_run:
        commit, url = hub.commit(target, files, f"Add {run.name} at step {step}")
        record_push(home, Push(run.name, step, place.repo, place.repo_type, place.folder, commit, now()))
    sizes = {name: len(file) if isinstance(file, bytes) else file.stat().st_size for name, file in files.items()}
    return {**vars(place), "private": target.private, "commit": commit, "url": url, "files": sizes}
