"""Which of a split's tasks a run plays."""

import re
import warnings
from collections.abc import Sequence
from itertools import islice

from ...core.errors import UsageError, unknown
from ...core.mixture import Name, sources_of
from ...core.seeds import derive_seed
from ...core.settings import RolloutSettings, Settings
from ...core.task import Task


def picks_of(settings: Settings, source: Name) -> RolloutSettings | None:
    """The settings by which a source picks its tasks. None if a mixture's --task-ids, as NAME/ID, name none of them."""
    own, ids = sources_of(settings)[source].rollout, settings.rollout.task_ids
    if source is None or not ids:
        return own
    ours = [name.removeprefix(f"{source}/") for name in ids if name.startswith(f"{source}/")]
    return own.model_copy(update={"task_ids": ours, "seeds": None}) if ours else None


def pick(tasks: Sequence[Task], settings: RolloutSettings, limit: int | None) -> list[Task]:
    """By id, by seed, or else the first `limit`."""
    if settings.task_ids and settings.seeds:
        raise UsageError("--task-ids and --seeds both pick tasks. Give one of them.")
    if settings.task_ids:
        by_id = {task.id: task for task in tasks}
        if missing := [name for name in settings.task_ids if name not in by_id]:
            raise UsageError(f"{unknown('task', missing[0], by_id)} It may be in another --split.")
        return [by_id[name] for name in dict.fromkeys(settings.task_ids)]
    if settings.seeds:
        return [tasks[index] for index in seed_indices(parse_seeds(settings.seeds), len(tasks))]
    return list(tasks[:limit])


def parse_seeds(text: str) -> Sequence[int]:
    seeds: Sequence[int] = []
    if match := re.fullmatch(r"(\d{1,18}):(\d{1,18})(?::0*([1-9]\d*))?", text.strip()):
        seeds = range(int(match[1]), int(match[2]), int(match[3] or 1))
    elif re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", text):
        seeds = list(dict.fromkeys(map(int, text.split(","))))
    if not seeds:
        raise UsageError(
            f"--seeds {text} gives no seeds. Write START:STOP[:STEP], stop excluded, or a list like 1,5,9."
        )
    return seeds


def seed_indices(seeds: Sequence[int], count: int) -> list[int]:
    """A seed below `count` is that task. A larger one is hashed, and moves on while its task is taken.

    `seed % count` would give 0:800:100 a single task out of 100. Stored runs depend on this mapping.
    """
    if len(seeds) > count:
        warnings.warn(
            f"There are {len(seeds)} seeds but only {count} tasks, so each task is played once.", stacklevel=1
        )
    seeds = list(islice(seeds, count))
    taken = {seed for seed in seeds if seed < count}
    indices = []
    for seed in seeds:
        index = seed
        if seed >= count:
            index = derive_seed("task", seed) % count
            while index in taken:
                index = (index + 1) % count
            taken.add(index)
        indices.append(index)
    return indices
