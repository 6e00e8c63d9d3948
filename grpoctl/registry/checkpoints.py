"""Which of a run's checkpoints is best, and which may go.

A `checkpoint` is a folder that stock PEFT or transformers loads. A `state` is what training needs to go on from it.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.mixture import metric_prefix, metrics_of
from .files import Stored, stored_files
from .grades import reward_span
from .home import Home
from .metrics import metric_names, read_metric
from .runs import Run, all_runs

Series = Mapping[str, list[tuple[int, float]]]


def validation_metric(name: str) -> str:
    """The metric that `checkpoint.metric_for_best_model` means."""
    return f"val/{name}" if name in ("reward", "success") else f"val/reward/{name}"


def validation_scores(home: Home, run: Run, rivals: Sequence[Run] = ()) -> dict[int, tuple[float, float]]:
    """For each validated step, its score and minus its unscored episodes, so that a higher pair is a better one.

    A mixture's score is the weighted mean of its sources' scores, in units that it shares with its `rivals`.
    """
    chosen, names = run.settings["checkpoint"], metric_names(home, run.name)
    metrics = {name: [*read_metric(home, run.name, name).items()] for name in names if "val/" in name}
    if not run.weights:
        return _scores(chosen, metrics)
    weights = {name: weight for name, weight in run.weights.items() if weight}
    scores = {name: _scores(chosen, metrics_of(metrics, name)) for name in weights}
    scores = {name: own for name, own in scores.items() if f"{metric_prefix(name)}val/reward" in metrics}
    steps = set.intersection(*map(set, scores.values())) if scores else set()
    factors = {name: weights[name] / sum(map(weights.__getitem__, scores)) for name in scores}
    if chosen["metric_for_best_model"] == "reward":
        spans = {name: max(reward_span(home, each.name, name, steps) for each in (run, *rivals)) for name in factors}
        factors = {name: factor / _unit(spans[name]) for name, factor in factors.items()}
    return {
        step: (
            math.fsum(factors[name] * own[step][0] for name, own in scores.items()),
            sum(own[step][1] for own in scores.values()),
        )
        for step in sorted(steps)
    }


def _unit(span: float) -> float:
    """The nearest power of ten, from 1 up, so that marks out of 100 do not outvote those out of 1."""
    return float(10 ** round(math.log10(max(span, 1))))


def _scores(chosen: Mapping[str, Any], metrics: Series) -> dict[int, tuple[float, float]]:
    """An error counts as the worst validation, and an unscored episode as 0 or, if that is less, as the worst."""
    sign = 1 if chosen["greater_is_better"] else -1
    scores = {step: sign * value for step, value in metrics.get(validation_metric(chosen["metric_for_best_model"]), [])}
    worst, scored = min(scores.values(), default=0.0), dict(metrics.get("val/scored", []))
    errors, unscored = (Counter(dict(metrics.get(f"val/{name}", []))) for name in ("errors", "unscored"))
    if 0 not in unscored:  # Release 0.1.0 began the run, so its first checkpoints would be spared the count.
        unscored.clear()
    for step in scores.keys() & (errors + unscored).keys():
        total = scores[step] * scored[step] + worst * errors[step] + min(worst, 0.0) * unscored[step]
        scores[step] = total / (scored[step] + errors[step] + unscored[step])
    return {step: (score, -unscored[step]) for step, score in scores.items()}


def best_checkpoint(home: Home, run: Run) -> Stored | None:
    """The best on `val`. Among equals, that with the fewest unscored episodes, and then the later."""
    scores = validation_scores(home, run)
    validated = [stored for stored in stored_files(home, run.name, "checkpoint") if stored.step in scores]
    return max(validated, key=lambda stored: (scores[step := stored.step or 0], step), default=None)


def shipped_checkpoint(home: Home, run: Run) -> Stored | None:
    """What the run's bare name means: its best checkpoint, else its last."""
    return best_checkpoint(home, run) or next(reversed(stored_files(home, run.name, "checkpoint")), None)


def prunable(home: Home, run: Run, keep: int) -> list[Stored]:
    """Checkpoints and states before the last `keep`, except the best and those that runs start or distil from."""
    best, runs = best_checkpoint(home, run), all_runs(home)
    needed = {other.parent_step for other in runs if other.parent == run.name} | {best and best.step}
    sources = {other.distilled_from for other in runs}
    old = [one for one in stored_files(home, run.name, "checkpoint")[:-keep] if f"{run.name}@{one.step}" not in sources]
    return [stored for stored in old if stored.step not in needed] + stored_files(home, run.name, "state")[:-keep]
