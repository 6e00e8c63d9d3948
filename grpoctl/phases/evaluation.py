"""One pass over some tasks: the work of `collect` and `eval`, and of training's validation and test."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..core.episode import Episode
from ..core.errors import RunError, UsageError
from ..core.mixture import Name, about_source, metric_prefix, naming, shares
from ..core.progress import log
from ..core.task import Split, Task
from ..registry.episodes import EpisodeStore
from ..registry.filters import Filter
from ..reporting.diagnosis import last_line
from ..reporting.slices import PassTally
from ..reporting.verdicts import change_in_reward
from ..rollout.passes import Group
from ..session.origins.seen import seen_at_start
from ..session.rollouts import Rollouts
from ..session.run_log import RunLog
from ..session.session import Result, Session
from ..session.successes import Successes
from ..session.task_source import TaskSource

Groups = Iterable[Sequence[Episode]]


@dataclass(frozen=True)
class TaskGroups(Sequence[Group]):
    """A group for each task, of its source's size, made when it is asked for."""

    tasks: Sequence[Task]
    sizes: Mapping[Name, int]

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, index: Any) -> Any:
        return Group(index, self.tasks[index], range(self.sizes[self.tasks[index].source_name]))


def run_collect(session: Session) -> Result:
    run_log, sources, _, rollouts = session
    settings, tasks = run_log.settings.rollout, list[Task]()
    split = settings.split or "train"
    for source in sources:
        with naming(source.name):
            if split == "train" and not source.share:
                log.info("It has the weight 0, so none of its episodes are collected for training.")
            else:
                tasks += _playable(source, split, source.settings.rollout.max_tasks)
    if not tasks:
        raise UsageError("--task-ids picks only tasks of weight 0, which are not collected. Play them with `eval`.")
    run_log.episodes.reopen_errors(0, split)
    sizes = {source.name: source.settings.rollout.num_generations for source in sources}
    groups = rollouts.play(TaskGroups(tasks, sizes), 0, split, settings.temperature, "Collecting")
    figures = _figures(run_log, rollouts.successes, tasks, groups, partial(run_log.episodes.by_task, split, 0))
    _conclude(run_log, figures)
    return {"split": split, **figures}


def run_eval(session: Session) -> Result:
    run_log, sources, _, rollouts = session
    split, tasks, seen = run_log.settings.rollout.split or "test", list[Task](), 0
    for source in sources:
        settings = source.settings
        limits = {"train": settings.rollout.max_tasks, "val": settings.eval.val_tasks, "test": settings.eval.test_tasks}
        with naming(source.name):
            own = _playable(source, split, limits[split])
            if known := len(seen_at_start(run_log, source.environment, [task.own for task in own])):
                log.warning(f"{known} of these {len(own)} tasks were seen in training.")
        tasks, seen = tasks + own, seen + known
    figures = evaluate(run_log, rollouts, tasks, 0, split, "Evaluating")
    _conclude(run_log, figures)
    return {"split": split, **figures, "seen_in_training": seen}


def evaluate(run_log: RunLog, rollouts: Rollouts, tasks: Sequence[Task], step: int, split: Split, stage: str) -> Result:
    """Play the tasks with the `eval` settings, and give their figures."""
    settings, stored = run_log.settings.eval, partial(run_log.episodes.by_task, split, step)
    size = settings.num_generations
    if not (split == "val" and run_log.has(step, "val/reward")):  # Else it was acted on.
        run_log.episodes.reopen_errors(step, split)
    sizes = dict.fromkeys(shares(run_log.settings), size * settings.passes)
    groups = rollouts.play(TaskGroups(tasks, sizes), step, split, settings.temperature, stage)
    if settings.passes == 1:
        return _figures(run_log, rollouts.successes, tasks, groups, stored)
    if not settings.temperature and not run_log.settings.rollout.policy:
        log.warning("Greedy passes are all alike. For their spread to mean something, --set eval.temperature above 0.")
    passes = [PassTally(tasks, run_log.run.weights) for _ in range(settings.passes)]
    figures = _figures(run_log, rollouts.successes, tasks, _tallied(groups, passes, size), stored)
    means = [tally.figures()["mean_reward"] for tally in passes]
    known = [mean for mean in means if mean is not None]
    return figures | {"pass_means": means, "pass_spread": statistics.stdev(known) if known[1:] else None}


def difference_on_test(store: EpisodeStore, step: int, weights: Mapping[str, float]) -> Result | None:
    """Pair the test episodes of `step` with those of the start, and give the difference in reward."""
    return change_in_reward(store.read(0, "test"), store.read(step, "test"), weights)


def figures_of(tasks: Sequence[Task], played: Groups, weights: Mapping[str, float]) -> Result:
    """Add up a pass's episodes as they come, since it can be far larger than memory."""
    tally = PassTally(tasks, weights)
    for episodes in played:
        tally.add(episodes)
    figures = tally.figures()
    for name, own in figures.get("by_source", {None: figures}).items():
        if not own["scored"]:
            said = f"No reward function applied to any of {own['episodes']} episodes: each returned None."
            raise RunError(about_source(name, f"{said} For a wrong answer, return 0."))
    return figures


def as_metrics(figures: Result, prefix: str = "") -> dict[str, float]:
    named = {
        "reward": figures["mean_reward"],
        "success": figures["success_rate"],
        "success_all": figures["success_rate_all"],
        "reply_tokens": figures["mean_tokens"],
        "cut_off": figures["outcomes"].get("max_tokens", 0) / figures["episodes"],
        **{key: figures.get(key) for key in ("ci_low", "ci_high", "scored", "errors", "unscored", "pass_spread")},
        **{f"reward/{part}": value for part, value in figures["parts"].items()},
    }
    metrics = {prefix + name: value for name, value in named.items() if value is not None}
    for name, own in figures.get("by_source", {}).items():
        metrics |= as_metrics(own, metric_prefix(name) + prefix)
    return metrics


def _conclude(run_log: RunLog, figures: Result) -> None:
    """Record the figures of a `collect` or an `eval`, and warn of its errors with the first of them."""
    run_log.record(0, as_metrics(figures), replace=True)
    if figures["errors"]:
        (first,) = run_log.episodes.find(Filter(errors=True), limit=1)
        log.warning(
            f"{figures['errors']} of {figures['episodes']} episodes ended in an error, such as: "
            f"{last_line(first.error)}\nFor the traceback: grpoctl show {run_log.name} --errors"
        )


def _figures(
    run_log: RunLog, successes: Successes, tasks: Sequence[Task], playing: Groups, stored: Callable[[], Groups]
) -> Result:
    """Add up groups as they are played, and again from the registry if their successes were withdrawn meanwhile."""
    withdrawn, figures = successes.withdrawn, figures_of(tasks, playing, run_log.run.weights)
    return figures if successes.withdrawn == withdrawn else figures_of(tasks, stored(), run_log.run.weights)


def _playable(source: TaskSource, split: Split, limit: int | None) -> list[Task]:
    if (picked := source.picked(split, limit)) is None:
        return []
    if not (tasks := source.playable(split, picked)):
        raise UsageError(f"There are no {split} tasks to play. Try another --split.")
    return [task.of_source(source.name) for task in tasks]


def _tallied(groups: Groups, passes: Sequence[PassTally], size: int) -> Groups:
    for group in groups:
        for index, tally in enumerate(passes):
            tally.add(group[index * size : (index + 1) * size])
        yield group
