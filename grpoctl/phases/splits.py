"""The tasks of a training run, with held-out ones really held out."""

from dataclasses import dataclass
from itertools import combinations

from ..core.errors import UsageError
from ..core.progress import log
from ..core.task import SPLITS, Split, Task
from .picking import pick
from .seen import seen_at_start
from .session import Session


@dataclass(frozen=True)
class Splits:
    train: list[Task]
    val: list[Task]
    test: list[Task]


def training_splits(session: Session) -> Splits:
    settings, tasks = session.settings, session.world.tasks
    train = session.playable("train", pick(tasks("train"), settings.rollout, None))
    if not train:
        raise UsageError("There are no train tasks. Give more data, or lower --holdout.")
    if not settings.data.holdout and not settings.data.eval_path:
        return Splits(train, [], [])
    for one, other in combinations(SPLITS, 2):
        if shared := {task.id for task in tasks(one)} & {task.id for task in tasks(other)}:
            raise UsageError(
                f"{len(shared)} tasks, such as {min(shared)!r}, are in both {one} and {other}, so they are not held "
                "out. Make tasks(split) give each split its own, or train without evaluating: --holdout 0"
            )
    val, test = _unseen(session, "val", settings.eval.val_tasks), _unseen(session, "test", settings.eval.test_tasks)
    if not test and settings.data.holdout:
        log.warning("There are no test tasks, so the run will end without a held-out result.")
    return Splits(train, val, test)


def _unseen(session: Session, split: Split, limit: int | None) -> list[Task]:
    tasks = session.world.tasks(split)
    if seen := seen_at_start(session, tasks):
        log.warning(f"Leaving out {len(seen)} of the {len(tasks)} {split} tasks: the starting policy trained on them.")
    return session.playable(split, [task for task in tasks if task.id not in seen][:limit])
