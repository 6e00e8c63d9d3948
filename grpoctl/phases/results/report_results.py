"""What stored episodes say about each run, and about one against another. Nothing is played to find out."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from ...core.episode import Episode
from ...registry.home import Home
from ...registry.metrics import read_metrics
from ...registry.runs import TRAINING_KINDS, Run, all_runs
from ...registry.scans import bare_episodes
from ...reporting.differences import paired
from ...reporting.statistics import paired_means, summarise, task_means
from ...session.origins.conditions import (
    changed_tasks,
    cut_short,
    differences,
    policy_of,
    reward_conditions,
    sampling_conditions,
)
from ...session.origins.seen import trained_on
from .comparison import holm


@dataclass(frozen=True)
class Played:
    """The episodes that stand for one policy, without their transcripts. `caveat` says why they are not final."""

    label: str
    run: Run
    episodes: list[Episode]
    mean_tokens: float | None
    caveat: str | None = None

    @cached_property
    def means(self) -> dict[str, float]:
        return task_means(self.episodes, "reward")

    @cached_property
    def graded(self) -> set[str]:
        """The tasks that a comparison can use."""
        return {episode.task.id for episode in self.episodes if episode.graded and episode.outcome != "error"}

    @cached_property
    def figures(self) -> dict[str, Any]:
        place = {"label": self.label, "step": self.episodes[0].step, "split": self.episodes[0].split}
        return {**place, **asdict(summarise(self.episodes)), "mean_tokens": self.mean_tokens, "caveat": self.caveat}


@dataclass(frozen=True)
class Pair:
    """B against A. `difference` is None where they share no task, and has no verdict where that would not be fair."""

    a: Played
    b: Played
    difference: dict[str, Any] | None
    caveats: list[str]

    @cached_property
    def means(self) -> tuple[dict[str, float], dict[str, float]]:
        return paired_means(self.a.episodes, self.b.episodes, "reward")


def results_of(home: Home, run: Run) -> list[Played]:
    """A training run has two: its start and its end. Until it has a final test, validation stands in."""
    metrics = {name: dict(series) for name, series in read_metrics(home, run.name).items()}
    if run.played_as not in TRAINING_KINDS:
        episodes = [episode for episode in bare_episodes(home, run.name) if not episode.teacher]
        stopped = cut_short(run)
        state = f"is {run.status}" if stopped == run.name else "did not finish"
        caveat = stopped and f"{stopped} {state}: these are its quickest episodes."
        return [Played(run.name, run, episodes, metrics.get("reply_tokens", {}).get(0), caveat)] if episodes else []
    if run.result and "test" in run.result and run.status != "running":
        split, steps, caveat = "test", [0, run.result["checkpoint"]], None
    else:
        split, steps = "val", sorted(metrics.get("val/reward", ()))
        caveat = f"{run.name} has no final test, so these figures are from validation."
    tokens = metrics.get(f"{split}/reply_tokens", {})
    return [
        Played(f"{run.name}@{step}" if step else f"{run.name} at the start", run, episodes, tokens.get(step), caveat)
        for step in sorted({*steps[:1], *steps[-1:]})
        if (episodes := bare_episodes(home, run.name, (step, split)))
    ]


def pairs_of(home: Home, results: Sequence[Sequence[Played]]) -> list[Pair]:
    """Each later run against the first, corrected for their number; then each training run against its start."""
    first, *others = results
    between = [_pair(home, *_matched(home, first[-1], other[-1])) for other in others if first and other]
    holm([pair.difference for pair in between if pair.difference and pair.difference["verdict"]])
    return between + [_pair(home, *played) for played in results if len(played) == 2]


def _matched(home: Home, a: Played, b: Played) -> tuple[Played, Played]:
    """Where a training run's own test will not do, `compare` may have left an evaluation that will."""
    if b.graded >= a.graded and not _unlike(a, b):
        return a, b
    options = [(a, other) for other in _replayed(home, b)] + [(other, b) for other in _replayed(home, a)]
    return next(((x, y) for x, y in options if x.graded == y.graded and not _unlike(x, y)), (a, b))


def _replayed(home: Home, played: Played) -> list[Played]:
    if played.run.kind not in TRAINING_KINDS or played.caveat:
        return []
    wanted = ("eval", "done", played.run.name, played.episodes[0].step)
    runs = [run for run in all_runs(home) if (run.kind, run.status, run.parent, run.parent_step) == wanted]
    return [
        replace(found, label=played.label)
        for run in runs
        if "purpose" in run.provenance
        for found in results_of(home, run)
    ]


def _pair(home: Home, a: Played, b: Played) -> Pair:
    before, after = paired_means(a.episodes, b.episodes, "reward")
    if not (shared := before.keys() & after.keys()):
        cure = f"`grpoctl compare {a.run.name} {b.run.name}` has a finished training run play the other's tasks."
        return Pair(a, b, None, [f"They share no scored task. {cure}"])
    unfair = [*dict.fromkeys(side.caveat for side in (a, b) if side.caveat)]
    if unlike := _unlike(a, b):
        unfair.append(f"They were not played alike: {unlike}.")
    replayed = [side for side in (a, b) if side.run.kind == "eval" and side.label != side.run.name]
    notes = [f"{side.label} played these tasks in {side.run.name}." for side in replayed]
    if policy_of(home, a.run, a.episodes[0].step) == policy_of(home, b.run, b.episodes[0].step):
        notes.append("They are the same policy, compared with itself.")
    if left_out := len({e.task.id for e in (*a.episodes, *b.episodes)} - shared):
        notes.append(f"{left_out} tasks are left out, as they were not scored on both sides.")
    if unscored := sum(e.unscored for e in (*a.episodes, *b.episodes) if e.task.id in shared):
        notes.append(f"{unscored} unscored episodes count as failures, with the lowest score.")
    if seen := len(shared & (trained_on(home, a.run) | trained_on(home, b.run))):
        notes.append(f"{seen} of the {len(shared)} tasks were seen in training.")
    difference = asdict(paired(before, after)) | ({"verdict": None} if unfair else {})
    return Pair(a, b, difference, unfair + notes)


def _unlike(a: Played, b: Played) -> str:
    if a.run.name == b.run.name:
        return ""
    conditions = (reward_conditions(side.run) | sampling_conditions(side.run) for side in (a, b))
    tasks = ({episode.task.id: episode.task for episode in side.episodes}.values() for side in (a, b))
    return "; ".join(filter(None, [differences(*conditions), changed_tasks(*tasks)]))
