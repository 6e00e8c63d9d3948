"""A run's diagnosis, from its metrics and a sample of its episodes. `show` calls it, so it stays light."""

import math
from collections.abc import Sequence
from dataclasses import asdict

from ...core.episode import Episode
from ...registry.files import stored_files
from ...registry.grades import first_episodes, last_pass
from ...registry.home import Home
from ...registry.metrics import read_metrics
from ...registry.runs import Run
from ...reporting.diagnosis import diagnose
from ...reporting.symptoms import Symptoms, windows

SAMPLE = 500


def findings(home: Home, run: Run) -> list[dict[str, str]]:
    """Diagnose a run. Each finding has a `name`, its `evidence`, and a `cure`."""
    metrics = {
        name: {step: value for step, value in series if math.isfinite(value)}
        for name, series in read_metrics(home, run.name).items()
    }
    steps = sorted(metrics.get("groups_with_signal", ()))
    first, _, last = windows(steps)
    early, recent = _sample(home, run, first), _sample(home, run, last)
    if not steps and (latest := last_pass(home, run.name)):
        recent = first_episodes(home, run.name, *latest, SAMPLE)
    early = [] if first == last else early
    live, saved = run.status == "running", [stored.step or 0 for stored in stored_files(home, run.name, "checkpoint")]
    symptoms = Symptoms(run.played_as, live, run.settings, metrics, steps, early, recent, saved, run.name)
    return [asdict(finding) for finding in diagnose(symptoms)]


def _sample(home: Home, run: Run, steps: Sequence[int]) -> list[Episode]:
    return [e for step in steps for e in first_episodes(home, run.name, step, "train", SAMPLE // len(steps))]
