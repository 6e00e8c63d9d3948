"""Which of a run's checkpoints is best, and which may go.

A `checkpoint` is a folder that stock PEFT or transformers loads. A `state` is what training needs to go on from it.
"""

from typing import Any

from ..registry.files import Stored, delete_stored, stored_files
from ..registry.home import Home
from ..registry.metrics import read_metrics
from ..registry.runs import Run, all_runs


def checkpoint_name(step: int) -> str:
    return f"checkpoints/step-{step}"


def state_name(step: int) -> str:
    return f"states/step-{step}.safetensors"


def validation_metric(name: str) -> str:
    """The metric that `checkpoint.metric_for_best_model` means."""
    return f"val/{name}" if name in ("reward", "success") else f"val/reward/{name}"


def best_checkpoint(home: Home, run: Run) -> Stored | None:
    """The best on `val`, and the later among equals. An error counts as the worst validation, so hides nothing."""
    chosen: dict[str, Any] = run.settings["checkpoint"]
    metrics, sign = read_metrics(home, run.name), 1 if chosen["greater_is_better"] else -1
    scores = {step: sign * value for step, value in metrics.get(validation_metric(chosen["metric_for_best_model"]), [])}
    worst, scored = min(scores.values(), default=0.0), dict(metrics.get("val/scored", []))
    for step, errors in metrics.get("val/errors", []):
        if errors and step in scores:
            scores[step] = (scores[step] * scored[step] + worst * errors) / (scored[step] + errors)
    validated = [stored for stored in stored_files(home, run.name, "checkpoint") if stored.step in scores]
    return max(validated, key=lambda stored: (scores[stored.step or 0], stored.step), default=None)


def shipped_checkpoint(home: Home, run: Run) -> Stored | None:
    """What the run's bare name means: its best checkpoint, else its last."""
    return best_checkpoint(home, run) or next(reversed(stored_files(home, run.name, "checkpoint")), None)


def surplus(home: Home, run: Run, keep: int) -> list[Stored]:
    """Checkpoints and states before the last `keep`, bar the best checkpoint and those that other runs started from."""
    best = best_checkpoint(home, run)
    needed = {other.parent_step for other in all_runs(home) if other.parent == run.name} | {best and best.step}
    old = stored_files(home, run.name, "checkpoint")[:-keep]
    return [stored for stored in old if stored.step not in needed] + stored_files(home, run.name, "state")[:-keep]


def prune(home: Home, run: Run) -> None:
    if keep := run.settings["checkpoint"]["save_total_limit"]:
        for stored in surplus(home, run, keep):
            delete_stored(home, stored)
