"""One pass over some tasks: the work of `collect` and `eval`, and of training's validation and test."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from ..core.episode import Episode
from ..core.errors import RunError, UsageError
from ..core.progress import log
from ..core.task import Split, Task
from ..registry.episodes import EpisodeStore, Filter
from ..reporting.diagnosis import last_line
from ..reporting.differences import paired
from ..reporting.slices import sliced_figures
from ..reporting.statistics import Tally, paired_means
from ..rollout.passes import Group
from ..session.data.picking import pick
from ..session.origins.seen import seen_at_start
from ..session.rollouts import Rollouts
from ..session.run_log import RunLog
from ..session.session import Result, Session
from ..session.successes import Successes

Groups = Iterable[Sequence[Episode]]


@dataclass(frozen=True)
class TaskGroups(Sequence[Group]):
    """A group for each task, made when it is asked for."""

    tasks: Sequence[Task]
    size: int

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, index: Any) -> Any:
        return Group(index, self.tasks[index], range(self.size))


def run_collect(session: Session) -> Result:
    run_log, environment, _, rollouts = session
    settings = run_log.settings.rollout
    split = settings.split or "train"
    tasks = _playable(rollouts, split, pick(environment.tasks(split), settings, settings.max_tasks))
    run_log.episodes.reopen_errors(0, split)
    groups = rollouts.play(TaskGroups(tasks, settings.num_generations), 0, split, settings.temperature, "Collecting")
    figures = _figures(rollouts.successes, tasks, groups, partial(run_log.episodes.by_task, split, 0))
    _conclude(run_log, figures)
    return {"split": split, **figures}


def run_eval(session: Session) -> Result:
    run_log, environment, _, rollouts = session
    settings = run_log.settings
    split = settings.rollout.split or "test"
    limits = {"train": settings.rollout.max_tasks, "val": settings.eval.val_tasks, "test": settings.eval.test_tasks}
    tasks = _playable(rollouts, split, pick(environment.tasks(split), settings.rollout, limits[split]))
    if seen := len(seen_at_start(run_log, environment, tasks)):
        log.warning(f"{seen} of these {len(tasks)} tasks were seen in training.")
    figures = evaluate(run_log, rollouts, tasks, 0, split, "Evaluating")
    _conclude(run_log, figures)
    return {"split": split, **figures, "seen_in_training": seen}


def evaluate(run_log: RunLog, rollouts: Rollouts, tasks: Sequence[Task], step: int, split: Split, stage: str) -> Result:
    """Play the tasks with the `eval` settings, and give their figures."""
    settings, stored = run_log.settings.eval, partial(run_log.episodes.by_task, split, step)
    size = settings.num_generations
    if not (split == "val" and run_log.has(step, "val/reward")):  # Else it was acted on.
        run_log.episodes.reopen_errors(step, split)
    groups = rollouts.play(TaskGroups(tasks, size * settings.passes), step, split, settings.temperature, stage)
    if settings.passes == 1:
        return _figures(rollouts.successes, tasks, groups, stored)
    if not settings.temperature and not run_log.settings.rollout.policy:
        log.warning("Greedy passes are all alike. For their spread to mean something, --set eval.temperature above 0.")
    passes = [Tally() for _ in range(settings.passes)]
    figures = _figures(rollouts.successes, tasks, _tallied(groups, passes, size), stored)
    means = [tally.summary().mean_reward for tally in passes]
    known = [mean for mean in means if mean is not None]
    return figures | {"pass_means": means, "pass_spread": statistics.stdev(known) if known[1:] else None}


def difference_on_test(store: EpisodeStore, step: int) -> Result | None:
    """Pair the test episodes of `step` with those of the start, and give the difference in reward."""
    before, after = paired_means(store.read(0, "test"), store.read(step, "test"), "reward")
    return asdict(paired(before, after)) if before.keys() & after.keys() else None


def figures_of(tasks: Sequence[Task], played: Groups) -> Result:
    """Add up a pass's episodes as they come, since it can be far larger than memory."""
    figures = sliced_figures(tasks, played)
    if not figures["scored"]:
        raise RunError(
            f"No reward function applied to any of {figures['episodes']} episodes: each returned None. "
            "For a wrong answer, return 0."
        )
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
    return {prefix + name: value for name, value in named.items() if value is not None}


def _conclude(run_log: RunLog, figures: Result) -> None:
    """Record the figures of a `collect` or an `eval`, and warn of its errors with the first of them."""
    run_log.record(0, as_metrics(figures), replace=True)
    if figures["errors"]:
        (first,) = run_log.episodes.find(Filter(errors=True), limit=1)
        log.warning(
            f"{figures['errors']} of {figures['episodes']} episodes ended in an error, such as: "
            f"{last_line(first.error)}\nFor the traceback: grpoctl show {run_log.name} --errors"
        )


def _figures(successes: Successes, tasks: Sequence[Task], playing: Groups, stored: Callable[[], Groups]) -> Result:
    """Add up groups as they are played, and again from the registry if their successes were withdrawn meanwhile."""
    withdrawn, figures = successes.withdrawn, figures_of(tasks, playing)
    return figures if successes.withdrawn == withdrawn else figures_of(tasks, stored())


def _playable(rollouts: Rollouts, split: Split, tasks: list[Task]) -> list[Task]:
    tasks = rollouts.playable(split, tasks)
    if not tasks:
        raise UsageError(f"There are no {split} tasks to play. Try another --split.")
    return tasks


def _tallied(groups: Groups, passes: Sequence[Tally], size: int) -> Groups:
    for group in groups:
        for index, tally in enumerate(passes):
            tally.add(group[index * size : (index + 1) * size])
        yield group
