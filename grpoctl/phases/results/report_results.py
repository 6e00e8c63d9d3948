"""What stored episodes say about each run, and about one against another. Nothing is played to find out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...registry.checkpoints import shipped_checkpoint
from ...registry.home import Home
from ...registry.metrics import read_metric
from ...registry.runs import TRAINING_KINDS, Run, all_runs
from ...registry.scans import bare_episodes
from ...reporting.verdicts import errors_left_out, holm, without_verdicts
from ...session.origins.conditions import cut_short
from .pairing import Pair, Side, mismatch, narrowed, pair_up


def results_of(home: Home, run: Run) -> list[Side]:
    """A run's results. A training run has its start and what it would ship, from validation until its final test."""
    if run.played_as not in TRAINING_KINDS:
        episodes = [episode for episode in bare_episodes(home, run.name) if not episode.teacher]
        stopped = cut_short(run)
        state = f"is {run.status}" if stopped == run.name else "did not finish"
        caveat = stopped and f"{stopped} {state}: these are its quickest episodes."
        tokens = read_metric(home, run.name, "reply_tokens")
        return [Side(run.name, run, episodes, tokens.get(0), caveat)] if episodes else []
    shipped, result = shipped_checkpoint(home, run), run.result or {}
    if "test" in result and run.status != "running" and (not shipped or shipped.step == result["checkpoint"]):
        split, steps, caveat = "test", [0, result["checkpoint"]], None
    else:
        split, steps = "val", [*read_metric(home, run.name, "val/reward")]
        steps += [step for step in steps if shipped and step == shipped.step]
        caveat = f"{run.name} has no final test, so these figures are from validation."
    tokens = read_metric(home, run.name, f"{split}/reply_tokens")
    return [
        Side(f"{run.name}@{step}" if step else f"{run.name} at the start", run, episodes, tokens.get(step), caveat)
        for step in sorted({*steps[:1], *steps[-1:]})
        if (episodes := bare_episodes(home, run.name, (step, split)))
    ]


def pairs_of(home: Home, results: Sequence[Sequence[Side]]) -> list[Pair]:
    """Pair each later run with the first, corrected for their number; then each training run with its start."""
    first, *others = results
    between = [_pair(home, *_matched(home, first[-1], other[-1])) for other in others if first and other]
    holm([pair.difference for pair in between if pair.difference and pair.difference["verdict"]])
    return between + [_pair(home, *played) for played in results if len(played) == 2]


def _matched(home: Home, a: Side, b: Side) -> tuple[Side, Side]:
    """The sides to pair. Where a training run's own test will not do, `compare` may have left an evaluation."""
    x, y = narrowed(a, b), narrowed(b, a)
    if _graded(y) >= _graded(x) and not mismatch(x, y):
        return a, b
    options = [(a, other) for other in _replayed(home, b)] + [(other, b) for other in _replayed(home, a)]
    return next(((x, y) for x, y in options if _graded(x) == _graded(y) and not mismatch(x, y)), (a, b))


def _graded(side: Side) -> set[str]:
    """The tasks that a comparison can use."""
    return {episode.task.id for episode in side.episodes if episode.graded and episode.outcome != "error"}


def _replayed(home: Home, played: Side) -> list[Side]:
    if played.run.kind not in TRAINING_KINDS or played.caveat:
        return []
    wanted = ("eval", "done", played.run.name, played.step)
    runs = [run for run in all_runs(home) if (run.kind, run.status, run.parent, run.parent_step) == wanted]
    return [
        replace(found, label=played.label)
        for run in runs
        if "purpose" in run.provenance
        for found in results_of(home, run)
    ]


def _pair(home: Home, a: Side, b: Side) -> Pair:
    """Pair two sides, with no verdict where one would not be fair."""
    pair = pair_up(home, a, b)
    if pair.difference and (a.caveat or b.caveat or pair.mismatch):
        change = without_verdicts(pair.difference)
        sources = {name: replace(part, difference=change["by_source"][name]) for name, part in pair.by_source.items()}
        return replace(pair, difference=change, by_source=sources)
    return pair


def caveats(pair: Pair) -> Iterator[str]:
    """What a reader must know of a pair, beginning with why it has no verdict."""
    a, b = sides = pair.a, pair.b
    if not pair.shared:
        cure = f"`grpoctl compare {a.run.name} {b.run.name}` has a finished training run play the other's tasks."
        yield f"They share no scored task. {cure}"
        return
    yield from dict.fromkeys(side.caveat for side in sides if side.caveat)
    if pair.mismatch:
        yield f"They were not played alike: {pair.mismatch}."
    for side in sides:
        if side.run.kind == "eval" and side.label != side.run.name:
            yield f"{side.label} played these tasks in {side.run.name}."
    if source := a.source or b.source:
        yield f"Of the mixture, only its source {source} is compared."
    if pair.same_policy:
        yield "They are the same policy, compared with itself."
    if pair.unshared_tasks:
        yield f"{pair.unshared_tasks} tasks are left out, as they were not scored on both sides."
    if pair.unshared_sources:
        yield f"These sources are left out altogether: {', '.join(pair.unshared_sources)}."
    if any(errors := [sum(episode.outcome == "error" for episode in side.episodes) for side in sides]):
        yield errors_left_out(*errors)
    if unscored := sum(e.unscored for e in (*a.episodes, *b.episodes) if e.task.id in pair.shared):
        yield f"{unscored} unscored episodes count as failures, with the lowest score."
    if pair.seen_in_training:
        yield f"{len(pair.seen_in_training)} of the {len(pair.shared)} tasks were seen in training."
