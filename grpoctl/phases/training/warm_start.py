"""The loop of `sft` and `dpo`: take a batch, update, record."""

import math
import time
from collections.abc import Sequence

from ...core.errors import UsageError
from ...core.seeds import derive_seed
from ...core.settings import Settings
from ...core.task import Task
from ...learning import schedules
from ...learning.batches import Sides
from ...learning.learner import Learner
from ...learning.objectives.dpo import Dpo
from ...learning.objectives.sft import Sft
from ...session.session import Result, Session
from ...session.settings.configuration import has_tasks
from ...session.states import read_position, read_state
from .final_test import final_test
from .loop import due, horizon, validate
from .saving import latest_state, save
from .splits import Splits, training_splits
from .trainability import check_start
from .warm_start_examples import examples


def run_warm_start(session: Session) -> Result:
    _check(session.settings, session.run.kind)
    check_start(session.settings, session.start)
    splits = training_splits(session) if has_tasks(session.run.settings) else Splits([], [], [])
    chosen = examples(session)
    size = min(session.settings.warm_start.batch_size, len(chosen))
    if epochs := session.settings.train.num_train_epochs:
        session.amend({"train.steps": math.ceil(epochs * len(chosen) / size), "train.num_train_epochs": None})
    _train(session, chosen, size, splits.val)
    return {"steps": session.settings.train.steps, "examples": len(chosen), **final_test(session, splits.test)}


def _train(session: Session, chosen: Sequence[Sides], size: int, val: Sequence[Task]) -> None:
    settings, steps, seed = session.settings, session.settings.train.steps, session.settings.run.seed
    learner, done = _learner(session, chosen)
    if done == 0:
        validate(session, val, 0)
    session.report("Training", done, steps)
    for step in range(done + 1, steps + 1):
        began, last = time.perf_counter(), horizon(session, step)
        batch = [schedules.task_index(at, len(chosen), seed) for at in range((step - 1) * size, step * size)]
        rate = schedules.learning_rate(settings.train, step, last)
        metrics = learner.update(batch, rate, derive_seed(seed, "update", step)).metrics
        epoch = step * size / len(chosen)
        metrics |= {"learning_rate": rate, "epoch": epoch, "step_seconds": time.perf_counter() - began}
        session.record(step, metrics)
        session.report("Training", step, steps, metrics)
        validated = (step == last or due(step, settings.eval.eval_steps)) and validate(session, val, step)
        if step == last or validated or due(step, settings.checkpoint.save_steps):
            save(session, step, learner.state(), {"step": step})


def _learner(session: Session, chosen: Sequence[Sides]) -> tuple[Learner[Sequence[int]], int]:
    """As it was at the last saved step, and that step."""
    objective = Dpo(chosen, session.settings.warm_start) if session.run.kind == "dpo" else Sft(chosen)
    learner = Learner(session.load(session.start.folder, trainable=True), objective, session.settings.train)
    if not (state := latest_state(session)):
        return learner, 0
    learner.restore(read_state(state))
    return learner, read_position(state)["step"]


def _check(settings: Settings, kind: str) -> None:
    if bool(settings.warm_start.data) == bool(settings.train.from_run):
        raise UsageError(f"{kind} learns from either --from-run RUN or --data FILE. Give one of them.")
    if settings.rollout.seeds or settings.rollout.task_ids or settings.rollout.split:
        raise UsageError(f"{kind} picks no tasks. Give --seeds, --task-ids or --split to the `collect` before it.")
    if not has_tasks(settings.model_dump()) and (settings.reward.functions or settings.data.eval_path):
        raise UsageError(
            f"--reward and --eval-data evaluate on an environment's tasks, and for {kind} --data holds examples "
            "instead. Name the tasks with --env, or with --set data.path=FILE."
        )
