"""`--curriculum history`: how much each task's rewards are expected to vary within a group, and draws by that.

Variance measures signal alike for pass/fail and for continuous rewards, and for groups of any size.
"""

import math
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..core.task import Task, levels
from .advantages import has_signal

POWER = 2  # A task is drawn in proportion to this power of its expected variance.
PRIOR = 0.25  # How many groups of a task's own the results of its kind are worth.
KEPT = 0.5  # What remains of a task's earlier results when it has a new one.
AFTER_TIE = 0.5  # What remains of a kind's chance for each tie since its last step with signal.
CAP = 0.95  # Variances above this quantile count as that, so that one wild reward does not take over the draws.


class Spread(NamedTuple):
    """A group's task, how many of its episodes have a reward, and the variance of those."""

    task_id: str
    scored: int
    variance: float


def spreads(groups: Iterable[tuple[str, Sequence[float]]]) -> list[Spread]:
    """Sum up groups' rewards. One with fewer than two, as after errors, is no tie, and is left out."""
    return [Spread(task_id, len(rewards), _variance(rewards)) for task_id, rewards in groups if len(rewards) > 1]


def _variance(rewards: Sequence[float]) -> float:
    mean = sum(rewards) / len(rewards)
    return sum((reward - mean) ** 2 for reward in rewards) / (len(rewards) - 1) if has_signal(rewards) else 0.0


class History:
    """What groups of `group_size` have shown of each task. It fades by half over `half_life` moves of the policy."""

    def __init__(self, tasks: Sequence[Task], group_size: int, half_life: float) -> None:
        self._tasks, self._group_size, self._half_life = tasks, group_size, half_life
        self._places = {task.id: place for place, task in enumerate(tasks)}
        self._kinds = np.array(_kinds(tasks))
        self._ties = np.zeros(self._kinds.max() + 1)
        self._moves = 0
        self._variances, self._groups, self._as_of = (np.zeros(len(tasks)) for _ in range(3))
        self._weights: np.ndarray | None = None

    def add(self, results: Sequence[Spread], trained: bool = True) -> None:
        """Take in some groups. If they are a step that was `trained` on, and one had signal, the policy has moved."""
        for task_id, scored, variance in results:
            place, new = self._places[task_id], (scored - 1) / (self._group_size - 1)
            old = KEPT * self._groups[place] * 0.5 ** ((self._moves - self._as_of[place]) / self._half_life)
            self._variances[place] = (old * self._variances[place] + new * variance) / (old + new)
            self._groups[place], self._as_of[place] = old + new, self._moves
        if trained:  # A kind can be learnt in a few steps, long before its results have faded.
            kinds = [self._kinds[self._places[result.task_id]] for result in results]
            with_signal = [kind for kind, result in zip(kinds, results, strict=True) if result.variance]
            np.add.at(self._ties, kinds, 1)
            self._ties[with_signal] = 0
            self._moves += bool(with_signal)
        self._weights = None

    @property
    def knows_signal(self) -> bool:
        return bool(self._variances.any())

    def draw(self, seed: int, taken: Iterable[str] = ()) -> Task | None:
        """Draw a task other than those `taken`, if one is left."""
        if self._weights is None:
            expected, ties = self.expected(), self._ties - self._ties.min()
            self._weights = (expected / (expected.max() or math.inf)) ** POWER * AFTER_TIE ** ties[self._kinds]
        weights = self._weights.copy()
        weights[[self._places[task_id] for task_id in taken]] = 0
        totals = weights.cumsum()
        point = (1 - random.Random(seed).random()) * totals[-1]
        return self._tasks[int(totals.searchsorted(point))] if point else None

    def expected(self) -> np.ndarray:
        """Each task's variance, shrunk towards that of its kind as its own results grow old. It needs `knows_signal`.

        A task counts at most once in its kind's mean, however often the draws have favoured it.
        """
        groups = self._groups * 0.5 ** ((self._moves - self._as_of) / self._half_life)
        trust = groups / (groups + PRIOR)
        own = trust * np.minimum(self._variances, np.quantile(self._variances[self._variances > 0], CAP))
        of_kinds = (np.bincount(self._kinds, own) + own.sum() / trust.sum()) / (np.bincount(self._kinds, trust) + 1)
        return np.asarray(own + (1 - trust) * of_kinds[self._kinds])


def _kinds(tasks: Sequence[Task]) -> list[int]:
    """Number the tasks' kinds. Tasks are of a kind if they have the same scenario and level, or lack them alike."""
    level_of = {task.id: level for level, pool in levels(tasks).items() for task in pool}
    numbers: dict[tuple[str | None, str | None], int] = {}
    return [numbers.setdefault((task.scenario, level_of.get(task.id)), len(numbers)) for task in tasks]


def revisits(place: int, share: float) -> bool:
    """Whether the group at `place` in a run is one of the evenly spaced `share` that is drawn uniformly."""
    return math.floor((place + 1) * share) > math.floor(place * share)
