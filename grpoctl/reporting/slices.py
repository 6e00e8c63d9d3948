"""Results apart for each scenario and each level of difficulty."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from ..core.episode import Episode
from ..core.task import Task, levels
from .statistics import Tally


def slices(tasks: Iterable[Task]) -> dict[str, dict[str, list[str]]]:
    """Task ids by name, under `by_scenario` and `by_difficulty`. Each is empty where the tasks have none."""
    tasks = list(tasks)
    scenarios: dict[str, list[str]] = {}
    for task in tasks:
        if task.scenario is not None:
            scenarios.setdefault(str(task.scenario), []).append(task.id)
    return {
        "by_scenario": dict(sorted(scenarios.items())),
        "by_difficulty": {name: [task.id for task in pool] for name, pool in levels(tasks).items()},
    }


def sliced_figures(tasks: Iterable[Task], played: Iterable[Sequence[Episode]]) -> dict[str, Any]:
    """The summary of the whole and of each slice. `played` gives each task's episodes once, and none is kept."""
    whole, named = Tally(), slices(tasks)
    parts = {key: {name: Tally() for name in names} for key, names in named.items()}
    of_task = [{task: parts[key][name] for name, ids in names.items() for task in ids} for key, names in named.items()]
    for episodes in played:
        task = episodes[0].task.id
        for tally in (whole, *(tallies[task] for tallies in of_task if task in tallies)):
            tally.add(episodes)
    return asdict(whole.summary()) | {
        key: {name: asdict(tally.summary()) for name, tally in tallies.items()} for key, tallies in parts.items()
    }
