"""Results apart for each source, each scenario and each level of difficulty."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ..core.episode import Episode
from ..core.mixture import by_source
from ..core.task import Task, levels
from .statistics import Tally
from .weighting import combined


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


class SlicedTally:
    """The summary of one source's episodes, and of each slice of them."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._whole, named = Tally(), slices(tasks)
        self._parts = {key: {name: Tally() for name in names} for key, names in named.items()}
        self._of_task = [
            {task: self._parts[key][name] for name, ids in names.items() for task in ids}
            for key, names in named.items()
        ]

    def add(self, episodes: Sequence[Episode]) -> None:
        task = episodes[0].task.id
        for tally in (self._whole, *(tallies[task] for tallies in self._of_task if task in tallies)):
            tally.add(episodes)

    def figures(self) -> dict[str, Any]:
        return asdict(self._whole.summary()) | {
            key: {name: asdict(tally.summary()) for name, tally in tallies.items()}
            for key, tallies in self._parts.items()
        }


class PassTally:
    """Adds up a pass, for each source. It is given each task's episodes once, and keeps none."""

    def __init__(self, tasks: Iterable[Task], weights: Mapping[str, float]) -> None:
        pools = by_source(tasks, lambda task: task.source_name)
        self._weights, self._tallies = weights, {name: SlicedTally(pool) for name, pool in pools.items()}

    def add(self, episodes: Sequence[Episode]) -> None:
        self._tallies[episodes[0].task.source_name].add(episodes)

    def figures(self) -> dict[str, Any]:
        return combined({name: tally.figures() for name, tally in self._tallies.items()}, self._weights)
