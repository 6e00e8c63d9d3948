"""Watching a live run from another process, through the registry."""

import time
from collections import defaultdict
from collections.abc import Iterator

from ...core.progress import OnProgress, Progress, log
from ...registry.episodes import EpisodeStore
from ...registry.home import Home
from ...registry.metrics import read_metrics
from ...registry.runs import TRAINING_KINDS, Run, get_run

POLL_SECONDS = 1.0
END_METRICS = {"Training": "loss", "Validation": "val/reward"}
"""The metric that tells that a stage of a step is over."""


def follow_run(home: Home, name: str, on_progress: OnProgress) -> None:
    """Pass on each new step and validation, or else the number of episodes, until the run ends or is killed."""
    run, store, count = get_run(home, name), EpisodeStore(home, name), None
    reported = {(event.stage, event.done) for event in _events(home, run, 0)}
    latest = max((step for _, step in reported), default=0)
    if run.status == "running" and run.kind in TRAINING_KINDS:
        on_progress(Progress(name, "Training", latest, run.settings["train"]["steps"]))
    while run.status == "running":
        time.sleep(POLL_SECONDS)
        run = get_run(home, name)  # Before the metrics, so that the last look misses none.
        for event in _events(home, run, latest):
            if (event.stage, event.done) not in reported:
                reported.add((event.stage, latest := event.done))
                on_progress(event)
        if run.kind not in (*TRAINING_KINDS, "sweep") and count != (count := store.count()):
            log.info(f"{count} episodes stored")


def _events(home: Home, run: Run, since: int) -> Iterator[Progress]:
    steps: dict[int, dict[str, float]] = defaultdict(dict)
    for name, series in read_metrics(home, run.name, since).items():
        for step, value in series:
            steps[step][name] = value
    for step, metrics in sorted(steps.items()):
        for stage, metric in END_METRICS.items():
            if metric in metrics:
                yield Progress(run.name, stage, step, run.settings["train"]["steps"], metrics)
