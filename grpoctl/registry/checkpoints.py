"""Which of a run's checkpoints is best, and which may go.

A `checkpoint` is a folder that stock PEFT or transformers loads. A `state` is what training needs to go on from it.
"""

from collections import Counter
from typing import Any

from .files import Stored, stored_files
from .home import Home
from .metrics import read_metrics
from .runs import Run, all_runs


def validation_metric(name: str) -> str:
    """The metric that `checkpoint.metric_for_best_model` means."""
    return f"val/{name}" if name in ("reward", "success") else f"val/reward/{name}"


def validation_scores(home: Home, run: Run) -> dict[int, tuple[float, float]]:
    """For each validated step, its score and minus its unscored episodes, so that a higher pair is a better one.

    An error counts as the worst validation, and an unscored episode as 0 or, if that is less, as the worst.
    """
    chosen: dict[str, Any] = run.settings["checkpoint"]
    metrics, sign = read_metrics(home, run.name), 1 if chosen["greater_is_better"] else -1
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
