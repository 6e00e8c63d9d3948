"""A run's diagnosis, from its metrics and a sample of its episodes. `show` calls it, so it stays light."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ...core.episode import Episode
from ...core.mixture import metrics_of
from ...registry.files import stored_files
from ...registry.grades import first_episodes, last_pass
from ...registry.home import Home
from ...registry.metrics import read_metrics
from ...registry.runs import Run
from ...reporting.diagnosis import diagnose
from ...reporting.symptoms import Symptoms, windows

SAMPLE = 500


def findings(home: Home, run: Run) -> list[dict[str, Any]]:
    """Diagnose a run. Each finding has a `name`, its `evidence`, a `cure`, and its `source` in a mixture."""
    metrics = {
        name: {step: value for step, value in series if math.isfinite(value)}
        for name, series in read_metrics(home, run.name).items()
    }
    whole, *sources = (_symptoms(home, run, metrics_of(metrics, name), name) for name in (None, *run.weights))
    return [asdict(finding) for finding in diagnose(whole, sources)]


def _symptoms(home: Home, run: Run, metrics: dict[str, dict[int, float]], source: str | None) -> Symptoms:
    def sample(steps: Sequence[int], split: str = "train") -> list[Episode]:
        return [e for step in steps for e in first_episodes(home, run.name, step, split, SAMPLE // len(steps), source)]

    steps = sorted(metrics.get("groups_with_signal", ()))
    first, _, last = windows(steps)
    early, recent = [] if first == last else sample(first), sample(last)
    if not steps and source and "val/reward" in metrics:  # It plays in no training step.
        recent = sample([max(metrics["val/reward"])], "val")
    elif not steps and (latest := last_pass(home, run.name)):
        recent = sample([latest[0]], latest[1])
    live, saved = run.status == "running", [stored.step or 0 for stored in stored_files(home, run.name, "checkpoint")]
    settings, own = run.for_source(source).settings, run.settings["mix"][source] if source else ()
    return Symptoms(run.played_as, live, settings, metrics, steps, early, recent, saved, run.name, source, own)
