"""One pass over some tasks: the work of `collect` and `eval`, and of training's validation and test."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.episode import Episode
from ..core.errors import RunError, UsageError
from ..core.progress import log
from ..core.task import Split, Task
from ..registry.metrics import has_metric
from ..reporting.slices import sliced_figures
from ..reporting.statistics import Tally
from ..rollout.passes import Group
from ..session.data.picking import pick
from ..session.origins.seen import seen_at_start
from ..session.session import Result, Session


@dataclass(frozen=True)
class Lineup(Sequence[Group]):
    """A group for each task, made when it is asked for."""

    tasks: Sequence[Task]
    size: int

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, index: Any) -> Any:
        return Group(index, self.tasks[index], range(self.size))


def run_collect(session: Session) -> Result:
    settings = session.settings.rollout
    split = settings.split or "train"
    tasks = _picked(session, split, settings.max_tasks)
    session.episodes.reopen_errors(0, split)
    groups = session.play(Lineup(tasks, settings.num_generations), 0, split, settings.temperature, "Collecting")
    return _finish(session, split, _figures(session, tasks, 0, split, groups))


def run_eval(session: Session) -> Result:
    settings = session.settings
    split = settings.rollout.split or "test"
    limits = {"train": settings.rollout.max_tasks, "val": settings.eval.val_tasks, "test": settings.eval.test_tasks}
    tasks = _picked(session, split, limits[split])
    seen = len(seen_at_start(session, tasks))
    if seen:
        log.warning(f"{seen} of these {len(tasks)} tasks were seen in training.")
    return _finish(session, split, evaluate(session, tasks, 0, split, "Evaluating") | {"seen_in_training": seen})


def evaluate(session: Session, tasks: Sequence[Task], step: int, split: Split, stage: str) -> Result:
    """Play the tasks with the `eval` settings, and give their figures."""
    settings = session.settings.eval
    size = settings.num_generations
    if not (split == "val" and has_metric(session.home, session.run.name, step, "val/reward")):  # Else it was acted on.
        session.episodes.reopen_errors(step, split)
    groups = session.play(Lineup(tasks, size * settings.passes), step, split, settings.temperature, stage)
    if settings.passes == 1:
        return _figures(session, tasks, step, split, groups)
    if not settings.temperature and not session.settings.rollout.policy:
        log.warning("Greedy passes are all alike. For their spread to mean something, --set eval.temperature above 0.")
    passes = [Tally() for _ in range(settings.passes)]
    figures = _figures(session, tasks, step, split, _dealt(groups, passes, size))
    means = [tally.summary().mean_reward for tally in passes]
    known = [mean for mean in means if mean is not None]
    return figures | {"pass_means": means, "pass_spread": statistics.stdev(known) if known[1:] else None}


def figures_of(tasks: Sequence[Task], played: Iterable[Sequence[Episode]]) -> Result:
    """A pass can be far larger than memory, so its episodes are added up as they come."""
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


def _figures(
    session: Session, tasks: Sequence[Task], step: int, split: Split, playing: Iterable[list[Episode]]
) -> Result:
    withdrawn, figures = session.successes.withdrawn, figures_of(tasks, playing)
    stale = session.successes.withdrawn != withdrawn
    return figures_of(tasks, session.episodes.by_task(split, step)) if stale else figures


def _picked(session: Session, split: Split, limit: int | None) -> list[Task]:
    tasks = session.playable(split, pick(session.world.tasks(split), session.settings.rollout, limit))
    if not tasks:
        raise UsageError(f"There are no {split} tasks to play. Try another --split.")
    return tasks


def _dealt(groups: Iterable[list[Episode]], passes: Sequence[Tally], size: int) -> Iterator[list[Episode]]:
    for group in groups:
        for index, tally in enumerate(passes):
            tally.add(group[index * size : (index + 1) * size])
        yield group


def _finish(session: Session, split: Split, figures: Result) -> Result:
    session.record(0, as_metrics(figures), replace=True)
    return {"split": split, **figures}
