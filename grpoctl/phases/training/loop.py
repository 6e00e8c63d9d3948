"""The training loop of `train`, `sft` and `dpo`. They differ in their source of batches and their objective."""

import time
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from ...core.seeds import derive_seed
from ...learning import schedules
from ...learning.learner import Objective
from ...session.run_log import RunLog
from ...session.states import Position
from .checkpoints import Checkpoints
from .sources import Batch, Source
from .stopping import Stopping


def train(
    run_log: RunLog,
    objective: Objective[Any],
    source: Source,
    checkpoints: Checkpoints,
    stopping: Stopping | None,
    until: int | None = None,
) -> Position:
    """Train from the last saved state to the step `until`, by default the last, unless `stopping` ends the run."""
    settings, steps = run_log.settings, run_log.settings.train.steps
    until = until or steps
    learner, at = checkpoints.restore(objective)
    run_log.report("Training", at.step, until)
    for step in range(at.step + 1, until + 1):
        if at.ended and at.steps == steps:  # A run that ended early goes on if it has been given more steps.
            break
        began, at.step, at.steps = time.perf_counter(), step, _horizon(run_log, step)
        batch = source.batch(at)
        if stopping:  # Before the update, so that nothing is played ahead of a run's last step.
            stopping.watch(at, batch.groups)
        rate = schedules.learning_rate(settings.train, step, at.steps)
        learn = partial(learner.update, batch.data, rate, derive_seed(settings.run.seed, "update", step))
        update = source.during(learn, _following(run_log, at, until))
        run_log.episodes.set_advantages(step, update.advantages)
        metrics = batch.metrics | update.metrics | {"learning_rate": rate} | _speed(began, batch)
        run_log.record(step, metrics)
        run_log.report("Training", step, until, metrics)
        checkpoints.after(at)
    return at


def _following(run_log: RunLog, at: Position, until: int) -> Position | None:
    """The position at which the next step begins, if one is to come."""
    last = at.ended or at.step == until
    return None if last else replace(deepcopy(at), step=at.step + 1, steps=_horizon(run_log, at.step + 1))


def _horizon(run_log: RunLog, step: int) -> int:
    """The run's length when `step` was first taken, so that extending a run never changes its past."""
    earlier = [steps for until, steps in run_log.run.provenance.get("horizons", []) if step <= until]
    return int(earlier[0]) if earlier else run_log.settings.train.steps


def _speed(began: float, batch: Batch) -> dict[str, float]:
    seconds, tokens = time.perf_counter() - began, batch.sampled_tokens
    longer = max(seconds, batch.metrics.get("rollout_seconds", 0))  # The batch may have been played a step ahead.
    return {"step_seconds": seconds} | ({} if tokens is None else {"tokens_per_second": tokens / longer})
