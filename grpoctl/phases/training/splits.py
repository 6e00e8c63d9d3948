"""The tasks of a training run, with held-out ones really held out."""

from dataclasses import dataclass

from ...core.errors import UsageError
from ...core.progress import log
from ...core.task import Split, Task
from ...session.data.picking import pick
from ...session.environment import Environment, same_task
from ...session.origins.seen import seen_at_start
from ...session.rollouts import Rollouts
from ...session.run_log import RunLog

CURE = "Make tasks(split) give each split its own, or train without evaluating: --holdout 0"


@dataclass(frozen=True)
class Splits:
    train: list[Task]
    val: list[Task]
    test: list[Task]


def training_splits(run_log: RunLog, environment: Environment, rollouts: Rollouts) -> Splits:
    settings, tasks = run_log.settings, environment.tasks
    train = rollouts.playable("train", pick(tasks("train"), settings.rollout, None))
    if not train:
        raise UsageError("There are no train tasks. Give more data, or lower --holdout.")
    if not settings.data.holdout and not settings.data.eval_path:
        return Splits(train, [], [])
    held_out = _apart(environment, "val", tasks("val"), "test"), tasks("test")
    if not (train := _apart(environment, "train", _apart(environment, "train", train, "test"), "val")):
        raise UsageError(f"Every train task is also in val or test, so they are not held out. {CURE}")
    if environment.rewardless:
        log.warning(
            "With no reward, nothing is validated or tested, and the last checkpoint ships. "
            f"The held-out tasks stay unseen, for: grpoctl eval {run_log.name} --reward NAME"
        )
        return Splits(train, [], [])
    val = rollouts.playable("val", _unseen(run_log, environment, "val", held_out[0])[: settings.eval.val_tasks])
    test = rollouts.playable("test", _unseen(run_log, environment, "test", held_out[1])[: settings.eval.test_tasks])
    if not test and settings.data.holdout:
        log.warning("There are no test tasks, so the run will end without a held-out result.")
    return Splits(train, val, test)


def _apart(environment: Environment, split: Split, tasks: list[Task], other: Split) -> list[Task]:
    """Leave out the tasks that a generator also gave to `other`, the split that is held out more."""
    held, originals = {task.id: task for task in environment.tasks(other)}, environment.originals
    shared = {task.id: task for task in tasks if originals[task.id] in held}
    for name, task in shared.items():
        if not same_task(task, held[originals[name]]):
            raise UsageError(f"Two different tasks, in {split} and in {other}, have the id {name!r}. Ids must differ.")
    if shared:
        log.warning(f"Left out of {split}, as they are in {other} too: {len(shared)} task(s), such as {min(shared)!r}.")
    return [task for task in tasks if task.id not in shared]


def _unseen(run_log: RunLog, environment: Environment, split: Split, tasks: list[Task]) -> list[Task]:
    if seen := seen_at_start(run_log, environment, tasks):
        who = "the starting policy" + (" or the run of --distill-from" if run_log.run.distilled_from else "")
        log.warning(f"Leaving out {len(seen)} of the {len(tasks)} {split} tasks: {who} trained on them.")
    return [task for task in tasks if task.id not in seen]
