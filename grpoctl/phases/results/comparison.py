"""`compare`: find or play the episodes that stand for each policy, and pair them."""

from dataclasses import asdict
from itertools import count
from statistics import fmean

from ...core.episode import Episode
from ...core.errors import UsageError
from ...core.layers import Layer, build, flatten, within
from ...core.progress import OnProgress, log
from ...core.secret_settings import hidden
from ...core.seeds import content_id
from ...inputs.code.loading import check_may_start
from ...inputs.code.objects import PREFIX
from ...registry.episodes import EpisodeStore
from ...registry.files import store_drawn
from ...registry.home import Home, open_home
from ...registry.runs import TRAINING_KINDS, Run, all_runs, find_run, get_run
from ...reporting.differences import ALPHA, paired, tasks_needed
from ...reporting.result_plots import comparison
from ...reporting.slices import slices
from ...reporting.statistics import pass_chances, summarise
from ...session.data.layouts import to_build_on
from ...session.lifecycle import begin, carry_on
from ...session.origins.conditions import cut_short
from ...session.origins.provenance import input_hashes
from ...session.origins.references import resolve
from ...session.session import Result
from ...session.settings.configuration import ENVIRONMENT, Asked, configure
from ..evaluation import run_eval
from .pairing import Side, counts_successes, holm, pair_up, success_mismatch


def compare(
    first: str, *others: str, metric: str = "reward", force: bool = False, on_progress: OnProgress | None = None
) -> Result:
    """Compare each of `others` with `first`. A training run alone is its start against its final test."""
    check_may_start()  # It may have to evaluate.
    with open_home() as home:
        pairs = (_sides(home, first, b, on_progress) for b in others) if others else [_start_and_end(home, first)]
        results = holm([_compared(home, a, b, metric, force, len(others) or 1) for a, b in pairs])
    results = [result if result["verdict"] == "unclear" else result | {"tasks_needed": None} for result in results]
    return results[0] if len(results) == 1 else {"comparisons": results}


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
        a = a if set(b.task_ids) <= set(a.task_ids) else None
    elif a and b and b.run.kind in TRAINING_KINDS:
        b = b if set(a.task_ids) <= set(b.task_ids) else None
    a = a or _evaluated(home, first, b, on_progress)
    return a, b or _evaluated(home, second, a, on_progress)


def _evaluated(home: Home, ref: str, like: Side | None, on_progress: OnProgress | None) -> Side:
    """Have the weights play the tasks of `like` under its settings, as an evaluation that later comparisons reuse."""
    layer = _same_conditions(like) if like else {}
    asked = Asked(layer | {"model.adapter": ref}, config="", whole_environment=bool(like))
    if any(PREFIX in str(layer.get(key)) for key in ("reward.functions", "env.name", "env.tools", "env.agent")):
        raise UsageError(
            f"{ref} has not played these tasks, and they need what was given as a Python object. "
            f"Give it to grpoctl.evaluate({ref!r}, ...), and compare that run."
        )
    settings, start = configure(home, "eval", asked)
    stored, _ = hidden(settings.model_dump())
    purpose = content_id(stored, input_hashes(settings, start), like and like.run.provenance["hashes"])
    earlier = next((run for run in all_runs(home) if run.provenance.get("purpose") == purpose), None)
    if earlier is None or earlier.status != "done":
        home.require_writable(f"evaluating {ref} for this comparison")
    if earlier is None:
        log.info(f"Evaluating {ref}" + (f" on the tasks of {like.label}, with its settings." if like else "."))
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
    picks = {"rollout.split": side.split, "rollout.task_ids": side.task_ids, "rollout.seeds": None}
    return layer | picks | {"rollout.policy": None}


def _compared(home: Home, a: Side, b: Side, metric: str, force: bool, comparisons: int) -> Result:
    pair = pair_up(home, a, b, metric)
    if not pair.difference:
        raise UsageError(f"{a.label} and {b.label} share no scored task. Play both with the same --split and --seeds.")
    if pair.mismatch and not force:
        raise UsageError(
            f"{a.label} and {b.label} were not played alike: {pair.mismatch}.\nTo compare anyway, pass --force."
        )
    if (rules := success_mismatch(a, b)) and not counts_successes(metric):
        log.warning(f"The success rates of {a.label} and {b.label} do not compare: {rules}.")
    image = comparison(a.label, b.label, metric, *pair.means, (a.episodes, b.episodes))
    plot = store_drawn(home, b.run.name, f"compare-{content_id(a.label, a.run.name, b.label, metric)[:8]}.png", image)
    return {
        **pair.difference,
        "metric": metric,
        "tasks_needed": tasks_needed(*pair.means, ALPHA / comparisons),
        "pass_at_k": [] if rules and not force else _pass_at_k(a, b),
        "a": _described(a, pair.shared),
        "b": _described(b, pair.shared),
        **_by_slice(a, *pair.means),
        "unshared_tasks": pair.unshared_tasks,
        "seen_in_training": sorted(pair.seen_in_training),
        "differences": pair.mismatch or None,
        "same_policy": pair.same_policy,
        "plot": str(plot),
    }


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


def _by_slice(side: Side, a: dict[str, float], b: dict[str, float]) -> Result:
    """The difference in each scenario and level, with p-values corrected for the number of those."""
    shared = {e.task.id: e.task for e in side.episodes if e.task.id in a and e.task.id in b}
    result = {}
    for key, named in slices(shared.values()).items():
        pairs = [[{task: means[task] for task in ids} for means in (a, b)] for ids in named.values()]
        rows = [asdict(paired(x, y)) | {"mean_a": fmean(x.values()), "mean_b": fmean(y.values())} for x, y in pairs]
        result[key] = dict(zip(named, holm(rows), strict=True))
    return result


def _described(side: Side, shared: set[str]) -> Result:
    """A side's figures on the shared tasks, but with all its errors: they may be why a task is not shared."""
    episodes = [episode for episode in side.episodes if episode.task.id in shared or episode.outcome == "error"]
    return {"label": side.label, "run": side.run.name, **asdict(summarise(episodes))}
