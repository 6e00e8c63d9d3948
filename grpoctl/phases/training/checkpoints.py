"""Validating and saving a training run's checkpoints, and going on from the last one."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ...core.errors import RunError, UsageError
from ...core.mixture import metrics_of, naming, shares
from ...core.progress import log
from ...core.task import Task
from ...learning.learner import Objective
from ...registry.checkpoints import prunable, validation_metric
from ...registry.files import delete_stored, stored_files, storing
from ...registry.home import Home
from ...session.replica import Replica
from ...session.rollouts import Rollouts
from ...session.run_log import RunLog
from ...session.states import Position, read_position, write_state
from ...session.weights import Weights
from ..evaluation import as_metrics, evaluate


@dataclass(frozen=True)
class Checkpoints:
    run_log: RunLog
    weights: Weights
    rollouts: Rollouts
    val: list[Task]

    def restore(self, objective: Objective[Any]) -> tuple[Replica, Position]:
        """Give a learner as it was at the last save, and that position. Without a save, validate the start."""
        self.weights.load(self.weights.start.folder, trainable=True)
        state = _latest_state(self.run_log.home, self.run_log.name)
        self.weights.replica.prepare(objective, self.run_log.settings.train, state)
        if self.val and not state:
            self._validate(0)
        return self.weights.replica, read_position(state) if state else Position()

    def after(self, at: Position) -> None:
        """Validate and save, where either is due."""
        settings, pauses = self.run_log.settings, self.run_log.run.provenance.get("sweep", {}).get("pauses", ())
        last = at.step in (at.steps, *pauses) or at.ended
        if validated := self.val and (last or _due(at.step, settings.eval.eval_steps)):
            self._validate(at.step)
        if last or validated or _due(at.step, settings.checkpoint.save_steps):
            self._save(at)

    def _validate(self, step: int) -> None:
        run_log, chosen = self.run_log, self.run_log.settings.checkpoint.metric_for_best_model
        metrics = as_metrics(evaluate(run_log, self.rollouts, self.val, step, "val", "Validating"), "val/")
        for name, share in shares(run_log.settings).items():
            if step == 0 and share and (own := metrics_of(metrics, name)):
                with naming(name):
                    _check_chosen(chosen, own)
        run_log.record(step, metrics)
        run_log.report("Validation", step, run_log.settings.train.steps, metrics)

    def _save(self, at: Position) -> None:
        """Write the checkpoint, then the state, which marks the save as complete."""
        home, run, replica = self.run_log.home, self.run_log.run, self.weights.replica
        try:
            with storing(home, run.name, "checkpoint", f"checkpoints/step-{at.step}", at.step) as folder:
                folder.mkdir()
                replica.save(folder)
            with storing(home, run.name, "state", f"states/step-{at.step}.safetensors", at.step) as file:
                write_state(file, replica.state(), at)
        except SafetensorError as error:
            raise RunError(f"Could not write the checkpoint of step {at.step}: {error}") from error
        if keep := self.run_log.settings.checkpoint.save_total_limit:
            for stored in prunable(home, run, keep):
                delete_stored(home, stored)


def _check_chosen(chosen: str, metrics: Collection[str]) -> None:
    if validation_metric(chosen) not in metrics:
        parts = [name.removeprefix("val/reward/") for name in metrics if name.startswith("val/reward/")]
        cure = "Define it with --success 'NAME>=X'." if chosen == "success" else f"It has: {['reward', *parts]}"
        raise UsageError(f"Validation gives no {chosen!r} to pick the best checkpoint by. {cure}")


def _due(step: int, every: int) -> bool:
    return bool(every) and step % every == 0


def _latest_state(home: Home, run: str) -> Path | None:
    """Find the last state before anything damaged. Going on from there makes the damaged files again."""
    checkpoints = stored_files(home, run, "checkpoint")
    states = stored_files(home, run, "state")
    damaged = [stored for stored in checkpoints + states if not stored.intact()]
    usable = [state for state in states if all((state.step or 0) < (stored.step or 0) for stored in damaged)]
    for stored in damaged:
        origin = f"step {usable[-1].step}" if usable else "the start"
        log.warning(
            f"The {stored.kind} of step {stored.step} is damaged. Going on from {origin}, with stored episodes."
        )
    return usable[-1].path if usable else None
