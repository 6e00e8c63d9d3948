"""Results apart for each scenario and each level of difficulty."""

from collections.abc import Iterable

from ..core.task import Task, levels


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
