"""One pass over some tasks: the work of `collect` and `eval`, and of training's validation and test."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace

from ..core.episode import Episode
from ..core.errors import RunError, UsageError
from ..core.progress import log
from ..core.task import Split, Task
from ..registry.metrics import has_metric
from ..reporting.slices import slices
from ..reporting.statistics import summarise
from ..rollout.passes import Group
from .picking import pick
from .seen import seen_at_start
from .session import Result, Session


def run_collect(session: Session) -> Result:
    settings = session.settings.rollout
    split = settings.split or "train"
    tasks = _picked(session, split, settings.max_tasks)
    session.episodes.reopen_errors(0, split)
    groups = [Group(index, task, range(settings.num_generations)) for index, task in enumerate(tasks)]
    return _finish(
        session, split, _figures(_scores(session.play(groups, 0, split, settings.temperature, "Collecting")))
    )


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
    groups = [Group(index, task, range(size * settings.passes)) for index, task in enumerate(tasks)]
    episodes = _scores(session.play(groups, step, split, settings.temperature, stage))
    if settings.passes == 1:
        return _figures(episodes)
    if not settings.temperature and not session.settings.rollout.policy:
        log.warning("Greedy passes are all alike. For their spread to mean something, --set eval.temperature above 0.")
    means = [summarise([e for e in episodes if e.sample // size == i]).mean_reward for i in range(settings.passes)]
    known = [mean for mean in means if mean is not None]
    return _figures(episodes) | {"pass_means": means, "pass_spread": statistics.stdev(known) if known[1:] else None}


def as_metrics(figures: Result, prefix: str = "") -> dict[str, float]:
    named = {
        "reward": figures["mean_reward"],
        "success": figures["success_rate"],
        "reply_tokens": figures["mean_tokens"],
        "cut_off": figures["outcomes"].get("max_tokens", 0) / figures["episodes"],
        **{key: figures.get(key) for key in ("ci_low", "ci_high", "scored", "errors", "pass_spread")},
        **{f"reward/{part}": value for part, value in figures["parts"].items()},
    }
    return {prefix + name: value for name, value in named.items() if value is not None}


def _picked(session: Session, split: Split, limit: int | None) -> list[Task]:
    tasks = session.playable(split, pick(session.world.tasks(split), session.settings.rollout, limit))
    if not tasks:
        raise UsageError(f"There are no {split} tasks to play. Try another --split.")
    return tasks


def _scores(groups: Iterable[list[Episode]]) -> list[Episode]:
    """Without what figures do not need, as a pass can be far larger than memory; and in a fixed order."""
    light = [
        replace(e, messages=(), info={}, turns=tuple(replace(turn, prompt_ids=(), logprobs=()) for turn in e.turns))
        for group in groups
        for e in group
    ]
    return sorted(light, key=lambda episode: (episode.group, episode.sample))


def _figures(episodes: Sequence[Episode]) -> Result:
    summary = summarise(episodes)
    if not summary.scored:
        raise RunError(f"No reward function applied to any of {len(episodes)} episodes: each returned None.")
    figures = asdict(summary)
    for key, named in slices({episode.task.id: episode.task for episode in episodes}.values()).items():
        parts = {name: set(ids) for name, ids in named.items()}
        figures[key] = {
            name: asdict(summarise([e for e in episodes if e.task.id in ids])) for name, ids in parts.items()
        }
    return figures


def _finish(session: Session, split: Split, figures: Result) -> Result:
    session.record(0, as_metrics(figures), replace=True)
    return {"split": split, **figures}
