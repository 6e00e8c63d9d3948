"""`compare`: find or play the episodes that stand for each policy, and pair them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import fmean

from ...core.episode import Episode
from ...core.errors import UsageError
from ...core.layers import Layer, build, everywhere, flatten, plain_key, within
from ...core.mixture import about_source
from ...core.progress import OnProgress, log
from ...core.secret_settings import hidden
from ...core.seeds import content_id
from ...inputs.code.objects import PREFIX
from ...registry.episodes import EpisodeStore
from ...registry.files import store_drawn
from ...registry.home import Home, open_home
from ...registry.runs import TRAINING_KINDS, Run, all_runs, find_run, get_run
from ...registry.sweeps import refuse_sweep
from ...reporting.differences import ALPHA, tasks_needed
from ...reporting.result_plots import comparison
from ...reporting.statistics import pass_chances
from ...reporting.verdicts import holm, weighted
from ...session.data.layouts import to_build_on
from ...session.lifecycle import begin, carry_on
from ...session.origins.conditions import cut_short
from ...session.origins.provenance import input_hashes
from ...session.origins.references import resolve
from ...session.session import Result
from ...session.settings.configuration import Asked, configure
from ...session.settings.inheritance import ENVIRONMENT, MACHINERY
from ..evaluation import run_eval
from .pairing import Pair, Side, by_slice, counts_successes, figures, narrowed, pair_up, success_mismatch

OBJECTS = ("reward.functions", "env.name", "env.tools", "env.agent")
"""The settings that may name a Python object."""


def compare(
    refs: Sequence[str], metric: str, force: bool, on_progress: OnProgress | None, asked: Asked | None = None
) -> Result:
    """Compare each of the other `refs` with the first. With `asked`, they all play under those settings."""
    first, *others = refs
    with open_home() as home:
        for run in filter(None, (find_run(home, ref.partition("@")[0]) for ref in refs)):
            refuse_sweep(run)
        if asked:
            pairs: Iterable[tuple[Side, Side]] = _played_as_asked(home, refs, asked, on_progress)
        else:
            pairs = (_sides(home, first, b, on_progress) for b in others) if others else [_start_and_end(home, first)]
        results = holm([_compared(home, a, b, metric, force, len(others) or 1) for a, b in pairs])
    for result in (part for whole in results for part in (whole, *whole.get("by_source", {}).values())):
        if result["verdict"] != "unclear":
            result["tasks_needed"] = None
    return results[0] if len(results) == 1 else {"comparisons": results}


def _played_as_asked(
    home: Home, refs: Sequence[str], asked: Asked, on_progress: OnProgress | None
) -> list[tuple[Side, Side]]:
    """The first plays as `eval` would, and the others as it did. A checkpoint alone is set against its run's start."""
    given = flatten(asked.settings)
    if weights := within(given, "model.adapter", "rollout.policy"):
        raise UsageError(f"{min(weights)} would play on every side. Name what to compare as A and B, and leave it out.")
    named = [resolve(home, ref) for ref in refs]  # So that none is refused after another has played.
    if len(refs) == 1:
        if not (named[0].run and named[0].step and named[0].run.kind in TRAINING_KINDS):
            raise UsageError(
                f"{refs[0]} is no training run's result. Name another: grpoctl compare OTHER {refs[0]} ..."
            )
        refs = [f"{named[0].run.name}@0", *refs]
    a = _evaluated(home, refs[0], replace(asked, settings=given | {"model.adapter": refs[0]}), None, on_progress)
    alike = _same_conditions(a) | within(flatten(a.run.given_settings), *MACHINERY, "model.device")
    alike |= within(given, "model")
    return [(a, _evaluated(home, ref, _asking(alike, ref), a, on_progress)) for ref in refs[1:]]


def _start_and_end(home: Home, name: str) -> tuple[Side, Side]:
    run = get_run(home, name)
    if run.played_as not in TRAINING_KINDS or not run.result or not (end := _stored(home, name)):
        cure = (
            f"Finish it: grpoctl resume {name}"
            if run.status != "done"
            else f"Name another: grpoctl compare OTHER {name}"
        )
        raise UsageError(f"{name} has no final test to set against its start. {cure}")
    return Side(f"{name} at the start", run, EpisodeStore(home, name).read(0, "test")), end


def _stored(home: Home, ref: str) -> Side | None:
    """A run's own episodes; for a training run, its final test. None for weights that have played nothing."""
    name, _, which = ref.partition("@")
    run = find_run(home, name)
    if run and which == "0" and run.played_as in TRAINING_KINDS:
        return Side(ref, run, EpisodeStore(home, name).read(0, "test")) if "start" in (run.result or {}) else None
    if run and run.kind not in TRAINING_KINDS and which in ("", "0"):
        if run.status != "done":
            raise UsageError(f"{ref} is {run.status}, and its quickest episodes are no fair sample. Finish it first.")
        if stopped := cut_short(run):
            raise UsageError(
                f"{ref} has only the quickest episodes of {stopped}, which did not finish. Play its tasks in a new run."
            )
        return Side(ref, run, _standing_for(home, run))
    if run and "@" not in ref and not run.result:
        raise UsageError(f"{ref} is {run.status}. Finish it, or name one of its checkpoints, such as {ref}@last.")
    weights = resolve(home, ref)
    if weights.run and weights.run.result and weights.run.result.get("checkpoint") == weights.step:
        tested = EpisodeStore(home, weights.run.name).read(weights.step, "test")
        return Side(ref, weights.run, tested) if tested else None
    return None


def _standing_for(home: Home, run: Run) -> list[Episode]:
    """A run's episodes. For a rescored training run, which holds many policies' episodes, those of its final test."""
    if run.played_as not in TRAINING_KINDS:
        return EpisodeStore(home, run.name).read()
    if not run.result or "test" not in run.result:
        raise UsageError(f"{run.name} has no final test, as {run.parent} had none. Rescore an `eval` of it instead.")
    return EpisodeStore(home, run.name).read(run.result["checkpoint"], "test")


def _sides(home: Home, first: str, second: str, on_progress: OnProgress | None) -> tuple[Side, Side]:
    a, b = _stored(home, first), _stored(home, second)
    if a and b and a.run.kind in TRAINING_KINDS and b.run.kind not in TRAINING_KINDS:
        a = a if _covers(a, b) else None
    elif a and b and b.run.kind in TRAINING_KINDS:
        b = b if _covers(b, a) else None
    a = a or _played_like(home, first, b, on_progress)
    return a, b or _played_like(home, second, a, on_progress)


def _covers(side: Side, other: Side) -> bool:
    return set(other.task_ids) <= set(narrowed(side, other).task_ids)


def _played_like(home: Home, ref: str, like: Side | None, on_progress: OnProgress | None) -> Side:
    """Have the weights play the tasks of `like` under its settings, or else those of their own run."""
    layer = _same_conditions(like) if like else {}
    if any(PREFIX in str(value) for key, value in layer.items() if plain_key(key) in OBJECTS):
        raise UsageError(
            f"{ref} has not played these tasks, and they need what was given as a Python object. "
            f"Give it to grpoctl.evaluate({ref!r}, ...), and compare that run."
        )
    return _evaluated(home, ref, _asking(layer, ref), like, on_progress)


def _asking(layer: Layer, ref: str) -> Asked:
    return Asked(layer | {"model.adapter": ref}, config="", whole_environment=bool(layer))


def _evaluated(home: Home, ref: str, asked: Asked, like: Side | None, on_progress: OnProgress | None) -> Side:
    """Play an evaluation that later comparisons reuse."""
    settings, start = configure(home, "eval", asked)
    stored, _ = hidden(settings.model_dump())
    name, _, step = (start.exact or "").partition("@")
    if origin := find_run(home, name):  # A name can change.
        stored["model"]["adapter"] = f"{origin.owner}@{step}"
    purpose = content_id(stored, input_hashes(settings, start), like and like.run.provenance["hashes"])
    earlier = next((run for run in all_runs(home) if run.provenance.get("purpose") == purpose), None)
    if earlier is None or earlier.status != "done":
        home.require_writable(f"evaluating {ref} for this comparison")
    if earlier is None:
        log.info(f"Evaluating {ref}" + (f" on the tasks and with the settings of {like.label}." if like else "."))
        name = begin(home, "eval", None, settings, start, run_eval, on_progress, purpose=purpose)["run"]
    else:
        name = earlier.name if earlier.status == "done" else carry_on(home, earlier.name, run_eval, on_progress)["run"]
    return Side(ref, get_run(home, name), EpisodeStore(home, name).read())


def _same_conditions(side: Side) -> Layer:
    settings = build(flatten(side.run.settings))
    layer = within(to_build_on(side.run), "run.seed", *ENVIRONMENT, "rollout", "eval")
    if side.run.played_as == "collect":
        layer["eval.temperature"] = settings.rollout.temperature
        layer |= {"eval.num_generations": settings.rollout.num_generations, "eval.passes": 1}
    layer |= dict.fromkeys(everywhere(layer, "rollout.seeds", "rollout.policy"))
    return layer | {"rollout.split": side.split, "rollout.task_ids": side.task_ids}


def _compared(home: Home, a: Side, b: Side, metric: str, force: bool, comparisons: int) -> Result:
    pair = pair_up(home, a, b, metric)
    if not pair.difference:
        raise UsageError(f"{a.label} and {b.label} share no scored task. Play both with the same --split and --seeds.")
    if pair.mismatch and not force:
        raise UsageError(
            f"{a.label} and {b.label} were not played alike: {pair.mismatch}.\nTo compare anyway, pass --force."
        )
    if source := pair.a.source or pair.b.source:
        log.info(f"Of the mixture, only its source {source} is compared.")
    return _about(home, pair, metric, force, comparisons)


def _about(home: Home, pair: Pair, metric: str, force: bool, comparisons: int) -> Result:
    """All that is said of a pair. Each source of a mixture has the same, with a plot of its own."""
    a, b, among = pair.a, pair.b, comparisons * len(pair.by_source)
    sources = {name: _about(home, part, metric, force, among) for name, part in pair.by_source.items()}
    if (rules := success_mismatch(a, b)) and not counts_successes(metric):
        log.warning(about_source(b.source, f"The success rates of {a.label} and {b.label} do not compare: {rules}."))
    means = (
        weighted({name: part.means for name, part in pair.by_source.items()}, b.run.weights) if sources else pair.means
    )
    return {
        **(pair.difference or {}),
        **({"by_source": sources, "unshared_sources": pair.unshared_sources} if sources else {}),
        "metric": metric,
        "tasks_needed": tasks_needed(*means, ALPHA / comparisons),
        "pass_at_k": [] if sources or (rules and not force) else _pass_at_k(a, b),
        "a": _described(a, pair),
        "b": _described(b, pair),
        **by_slice(pair),
        "unshared_tasks": pair.unshared_tasks,
        "seen_in_training": sorted(pair.seen_in_training),
        "differences": pair.mismatch or None,
        "same_policy": pair.same_policy,
        "plot": None if sources else str(_plot(home, pair, metric)),
    }


def _plot(home: Home, pair: Pair, metric: str) -> Path:
    """That of one source among several has no verdict, which would be uncorrected."""
    a, b = pair.a, pair.b
    title, alone = about_source(b.source, metric), not (a.source and b.source)
    image = comparison(a.label, b.label, title, *pair.means, (a.episodes, b.episodes), verdict=alone)
    name = content_id(a.label, a.run.name, b.label, title)[:8]
    return store_drawn(home, b.run.name, f"compare-{name}.png", image)


def _pass_at_k(a: Side, b: Side) -> list[Result]:
    """Each side's pass@1, 2, 4, ..., over the tasks that have k episodes without an error on both sides."""
    rows: list[Result] = []
    for power in count():
        chances = [pass_chances(side.episodes, 2**power) for side in (a, b)]
        if not (shared := chances[0].keys() & chances[1].keys()):
            break
        mean_a, mean_b = (fmean(side[task] for task in shared) for side in chances)
        rows.append({"k": 2**power, "tasks": len(shared), "a": mean_a, "b": mean_b})
    return rows


def _described(side: Side, pair: Pair) -> Result:
    """A side's figures on the shared tasks, but with all its errors: they may be why a task is not shared."""
    episodes = [e for e in side.episodes if e.task.id in pair.shared or e.outcome == "error"]
    weights = side.run.weights | pair.b.run.weights
    return {"label": side.label, "run": side.run.name, **figures(replace(side, episodes=episodes), weights)}
