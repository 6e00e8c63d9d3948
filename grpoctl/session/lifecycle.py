"""Beginning and resuming a run, and recording how it ended."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from ..core.errors import UsageError
from ..core.layers import parse
from ..core.progress import OnProgress, log
from ..core.settings import Settings
from ..registry.episodes import EpisodeStore
from ..registry.filters import Filter
from ..registry.home import Home
from ..registry.metrics import read_metrics
from ..registry.runs import Run, claim, create_run, discard_if_empty, get_run, update_run
from .data.layouts import columns_begun_with, misread
from .launch import import_loader
from .origins.provenance import Changed, input_hashes, of_a_reward, of_globals, refuse_changes, versions
from .origins.references import Reference, resolve
from .run_log import RunLog
from .session import Result, Work, open_session
from .settings.device import device_for
from .settings.secrets import say_how_to_give_again, with_secrets

TO_GO_ON = "To go on from here: grpoctl resume"


def begin(
    home: Home,
    kind: str,
    name: str | None,
    settings: Settings,
    start: Reference,
    work: Work,
    on_progress: OnProgress | None = None,
    **provenance: Any,
) -> Result:
    """Store a new run, and do its work. It is stored before anything slow, so that any later kill can be resumed."""
    origin = resolve(home, start.exact) if start.step == 0 else start  # RUN@0 owes nothing to RUN's training.
    parent = origin.run.name if origin.run else settings.train.from_run
    with_secrets(settings, kind)  # Refuses what would be stored in vain, or must not be: env:$KEY.
    with create_run(
        home,
        name,
        kind=kind,
        env="+".join(settings.mix) or settings.env.name,
        model=settings.rollout.policy or settings.model.name,
        parent=parent and parent.partition("@")[0],
        parent_step=origin.step,
        settings=settings.model_dump(),
        provenance={"versions": versions(), "hashes": input_hashes(settings, start), "columns": {}, **provenance},
    ) as run:
        say_how_to_give_again(run)
        try:
            return _carry_out(home, run, start, work, on_progress)
        except UsageError:
            discard_if_empty(home, run.name)
            raise


def carry_on(
    home: Home, name: str, work: Work, on_progress: OnProgress | None, amend: Callable[[Run], Run] = lambda run: run
) -> Result:
    """Resume a run. `amend` may change the stored run, once it is certain that it can go on."""
    get_run(home, name)
    with claim(home, name):
        run = get_run(home, name)
        settings = parse(run.settings)
        start = resolve(home, None if run.kind == "rescore" else settings.model.adapter)
        run = _with_present_inputs(home, run, input_hashes(settings, start))
        if (then := run.provenance["versions"]) != (present := versions()):
            moved = ", ".join(
                f"{key} {then[key]} to {present.get(key)}" for key in then if then[key] != present.get(key)
            )
            log.warning(
                f"Libraries changed since {name} began ({moved}), so results may differ from an unbroken run's."
            )
        device_for(settings.model.device)
        updates = read_metrics(home, name).get("loss")
        old = "columns" not in run.provenance
        amend(replace(run, settings=columns_begun_with(name, settings, run.kind).model_dump()) if old else run)
        try:
            return _carry_out(home, update_run(home, name, status="running", error=None), start, work, on_progress)
        except UsageError as error:
            if read_metrics(home, name).get("loss") == updates:  # It was refused, so it stays as it was.
                kept = {key: getattr(run, key) for key in ("settings", "provenance", "result", "error")}
                update_run(home, name, status="interrupted" if run.status == "running" else run.status, **kept)
            from_file = old and bool(settings.data.path or settings.warm_start.data)
            if from_file and isinstance(error, Changed) and error.inputs[0].startswith(("tasks:", "examples")):
                raise misread(name, "Its rows now give other prompts than those that it stored.") from error
            raise


@contextmanager
def recording_failure(home: Home, name: str) -> Iterator[None]:
    """Store why the run stopped, and say how to go on."""
    try:
        yield
    except BaseException as error:
        failed = isinstance(error, Exception)
        with suppress(sqlite3.Error, OSError):  # On a full disk even this fails, and the run shows as interrupted.
            update_run(home, name, status="failed" if failed else "interrupted", error=str(error) or None)
        if not isinstance(error, UsageError):  # A sweep's advice replaces that of its candidate.
            others = [note for note in getattr(error, "__notes__", []) if not note.startswith(TO_GO_ON)]
            error.__notes__ = [*others, f"{TO_GO_ON} {name}"]
        raise


def _carry_out(home: Home, run: Run, start: Reference, work: Work, on_progress: OnProgress | None) -> Result:
    with recording_failure(home, run.name):
        settings = with_secrets(parse(run.given_settings), run.kind)
        if run.kind != "rescore":
            import_loader(settings)
        with open_session(RunLog(home, run, settings, on_progress), start) as session:
            result = {"run": run.name, **work(session)}
        update_run(home, run.name, status="paused" if result.get("paused") else "done", result=result)
    return result


def _with_present_inputs(home: Home, run: Run, present: Mapping[str, str]) -> Run:
    """The run, if it can go on with inputs of these hashes. Until it has a score, its reward's code may be mended."""
    stored, episodes = run.provenance["hashes"], EpisodeStore(home, run.name)
    changed = [name for name in stored if stored[name] != present.get(name)]
    if changed and all(map(of_a_reward, changed)) and _has_no_score(home, run):
        log.info(f"Nothing in {run.name} has a score yet, so its episodes are graded with the reward as it is now.")
        for place in episodes.places():  # Also those for which it returned None.
            episodes.grade(episodes.group(*place, as_played=True))
        hashes = stored | {name: value for name, value in present.items() if of_a_reward(name)}
        return update_run(home, run.name, provenance=run.provenance | {"hashes": hashes})
    try:
        refuse_changes(run.name, stored, present)
    except Changed as refusal:
        if episodes.count() and any(map(of_a_reward, refusal.inputs)):
            in_python = any(map(of_globals, stored))
            cure = f"grpoctl.rescore({run.name!r}, reward=...)" if in_python else f"grpoctl rescore {run.name}"
            raise Changed(run.name, refusal.inputs, f"To grade its stored episodes with the new code: {cure}") from None
        raise
    return run


def _has_no_score(home: Home, run: Run) -> bool:
    """Whether no score exists or was acted on, as by a GRPO step that has metrics or a step after it."""
    episodes = EpisodeStore(home, run.name)
    acted = run.kind == "train" and (read_metrics(home, run.name) or episodes.last_step() > 1)
    return not acted and not list(episodes.find(Filter(rank="best"), limit=1))
