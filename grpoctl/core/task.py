"""Tasks, and the splits that they belong to."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
MOST_LEVELS = 6


@dataclass(frozen=True)
class Task:
    """One problem. `id` names its content and is the same in every release; `data` must be JSON.

    Reward functions receive each key of `data` as a column. `source` says where a user can find it (`file:line`).
    `source_name` is set by a mixture, which stores each task as NAME/ID. Its environment sees neither.
    """

    id: str
    data: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    difficulty: float | None = None
    scenario: str | None = None
    source: str | None = None
    source_name: str | None = None

    def of_source(self, name: str | None) -> "Task":
        """The task as a mixture holds it, with an id that no other source has."""
        return replace(self, id=f"{name}/{self.id}", source_name=name) if name else self

    @property
    def own(self) -> "Task":
        """The task as its environment made it."""
        name = self.source_name
        return replace(self, id=self.id.removeprefix(f"{name}/"), source_name=None) if name else self


def levels(tasks: Iterable[Task]) -> dict[str, list[Task]]:
    """The tasks that have a difficulty, easiest level first. Many distinct values are joined into ranges."""
    graded = [(task.difficulty, task) for task in tasks if task.difficulty is not None]
    values = sorted(value for value, _ in graded)
    if len(set(values)) > MOST_LEVELS:
        tops = sorted({values[len(values) * (place + 1) // MOST_LEVELS - 1] for place in range(MOST_LEVELS)})
    else:
        tops = sorted(set(values))
    pools: list[list[tuple[float, Task]]] = [[] for _ in tops]
    for value, task in graded:
        pools[bisect_left(tops, value)].append((value, task))
    return {_span([value for value, _ in pool]): [task for _, task in pool] for pool in pools}


def _span(values: list[float]) -> str:
    return "-".join(f"{value:.15g}" for value in sorted({min(values), max(values)}))
