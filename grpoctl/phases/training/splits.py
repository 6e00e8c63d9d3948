"""The tasks of a training run, with held-out ones really held out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ...core.errors import UsageError
from ...core.mixture import naming
from ...core.progress import log
from ...core.seeds import content_id
from ...core.task import Split, Task
from ...reporting.differences import fewest_for_a_verdict
from ...session.environment import Environment, same_task
from ...session.origins.seen import prompt_key, seen_at_start
from ...session.run_log import RunLog
from ...session.task_source import TaskSource

CURE = "Make tasks(split) give each split its own, or train without evaluating: --holdout 0"
VAL_OF_UNTRAINED = 0.2


@dataclass(frozen=True)
class Splits:
    train: list[Task] = field(default_factory=list)
    val: list[Task] = field(default_factory=list)
    test: list[Task] = field(default_factory=list)


@dataclass(frozen=True)
class Used:
    """Tasks of one source, which the others may not hold out. `how` says what it does with them."""

    source: TaskSource
    tasks: list[Task]
    how: str

    def among(self, other: TaskSource, tasks: list[Task]) -> set[str]:
        """The ids of another source's tasks that repeat these. Ids such as `seed-1` match only in one environment."""
        alike, ours = other.settings.env == self.source.settings.env, {task.id: task.data for task in self.tasks}
        by_id = {task.id for task in tasks if task.id in ours and (alike or (task.data and task.data == ours[task.id]))}
        return by_id | {name for name, key in _prompt_keys(other, tasks).items() if key in self._prompts}

    @cached_property
    def _prompts(self) -> set[str]:
        return set(_prompt_keys(self.source, self.tasks).values())


def _prompt_keys(source: TaskSource, tasks: list[Task]) -> dict[str, str]:
    """Only for a file's rows, which their prompts tell apart. Other tasks may all begin alike."""
    environment = source.environment
    pairs = zip(tasks, environment.prompts(tasks), strict=True) if source.settings.data.path else ()
    return {task.id: prompt_key(prompt, environment.system) for task, prompt in pairs if prompt}


def training_splits(run_log: RunLog, sources: Sequence[TaskSource]) -> Splits:
    """The tasks of all the sources. What one trains on or picks checkpoints by, no other tests."""
    trained = []
    for source in (source for source in sources if source.share):
        with naming(source.name):
            trained.append(Used(source, _train(source), "trains on"))
    held_out = {}
    for source in sources:
        with naming(source.name):
            held_out[source] = _held_out(run_log, source, trained)
    validated = [Used(source, val, "validates on") for source, (val, _) in held_out.items() if source.share]
    splits = Splits([task.of_source(used.source.name) for used in trained for task in used.tasks])
    for source, (val, test) in held_out.items():
        with naming(source.name):
            val, test = _playable(source, val, _unused(source, "test", test, validated))
        splits.val.extend(task.of_source(source.name) for task in val)
        splits.test.extend(task.of_source(source.name) for task in test)
    if 0 < len(splits.test) < (fewest := fewest_for_a_verdict()):
        log.info(f"A verdict takes {fewest} test tasks or more, and this run has {len(splits.test)}.")
    return splits


def _holds_out(source: TaskSource) -> bool:
    return bool(source.settings.data.holdout or source.settings.data.eval_path or not source.share)


def _train(source: TaskSource) -> list[Task]:
    environment = source.environment
    if (picked := source.picked("train", None)) is None:
        raise UsageError("--task-ids names none of its tasks. Add one, or give the source the weight 0.")
    if not (train := source.playable("train", picked)):
        raise UsageError("There are no train tasks. Give more data, or lower --holdout.")
    if not _holds_out(source):
        return train
    if not (train := _apart(environment, "train", _apart(environment, "train", train, "test"), "val")):
        raise UsageError(f"Every train task is also in val or test, so they are not held out. {CURE}")
    return train


def _held_out(run_log: RunLog, source: TaskSource, trained: Sequence[Used]) -> tuple[list[Task], list[Task]]:
    environment, limits = source.environment, source.settings.eval
    if not _holds_out(source):
        return [], []
    if environment.rewardless:
        log.warning(
            "With no reward, nothing is validated or tested, and the last checkpoint ships. "
            f"The held-out tasks stay unseen, for: grpoctl eval {run_log.name} --reward NAME"
        )
        return [], []
    val, test = environment.tasks("val"), environment.tasks("test")
    unsplit = not source.share and (val == test or not (val and test))  # A file that is only evaluated is read whole.
    val, test = ([], test or val) if unsplit else (_apart(environment, "val", val, "test"), test)
    val = _unused(source, "val", _unseen(run_log, environment, "val", val), trained)
    test = _unused(source, "test", _unseen(run_log, environment, "test", test), trained)
    if unsplit:
        shuffled = sorted(test, key=lambda task: content_id(task.id))
        val = shuffled[: int(VAL_OF_UNTRAINED * len(test))][: limits.val_tasks]
        taken = {task.id for task in val}
        test = [task for task in test if task.id not in taken]
    return val[: limits.val_tasks], test


def _playable(source: TaskSource, val: list[Task], test: list[Task]) -> tuple[list[Task], list[Task]]:
    if source.share and (source.environment.rewardless or not _holds_out(source)):
        return [], []
    val, test = source.playable("val", val), source.playable("test", test[: source.settings.eval.test_tasks])
    if not test and not source.share:
        raise UsageError("It has the weight 0 and no test tasks, so it would play no part. Give it some, or drop it.")
    if not test and source.settings.data.holdout:
        log.warning("There are no test tasks, so the run will end without a held-out result.")
    return val, test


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


def _unused(source: TaskSource, split: Split, tasks: list[Task], uses: Sequence[Used]) -> list[Task]:
    """Leave out the tasks that other sources use."""
    for used in uses:
        if used.source is not source and (shared := used.among(source, tasks)):
            log.warning(
                f"Leaving out {len(shared)} of the {len(tasks)} {split} tasks: {used.source.name} {used.how} them."
            )
            tasks = [task for task in tasks if task.id not in shared]
    return tasks
