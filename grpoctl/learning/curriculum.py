"""Which task comes next: first a level of difficulty, then the next task of that level's pool."""

import math
import random
from collections.abc import Mapping, Sequence

from ..core.errors import UsageError
from ..core.seeds import derive_seed
from ..core.settings import CurriculumSettings
from ..core.task import Task, levels
from .schedules import task_index

EVERYTHING = "all"

Metrics = Mapping[str, Sequence[tuple[int, float]]]


def mixture(count: int, progress: float, sigma: float, easiest_share: float) -> list[float]:
    """A Gaussian over the levels, whose centre is the easiest at a `progress` of 0 and the hardest at 1."""
    distances = [(level - progress * (count - 1)) ** 2 / (2 * sigma**2) for level in range(count)]
    shares = _normalised([math.exp(min(distances) - distance) for distance in distances])
    if shares[0] >= easiest_share:
        return shares
    return [easiest_share, *(share * (1 - easiest_share) for share in _normalised(shares[1:]))]


def unlock(count: int, progress: float) -> list[float]:
    """The run has as many equal stages as levels. Each opens one more, and the open ones are drawn alike."""
    return _normalised([float(level <= progress * count) for level in range(count)])


def adaptive(signal: Sequence[float], groups: Sequence[float]) -> list[float]:
    """Each level's chance that a group has signal, by Laplace's rule, so that none is ever given up."""
    return _normalised([(useful + 1) / (played + 2) for useful, played in zip(signal, groups, strict=True)])


def _normalised(weights: Sequence[float]) -> list[float]:
    return [weight / sum(weights) for weight in weights]


class Curriculum:
    """Draws tasks. Its only state, `drawn`, counts those taken from each pool so far, and is saved with the run."""

    def __init__(self, tasks: Sequence[Task], settings: CurriculumSettings, seed: int) -> None:
        self._settings, self._seed = settings, seed
        self.active = settings.kind not in ("none", "history")
        if self.active and (plain := [task for task in tasks if task.difficulty is None]):
            raise UsageError(
                f"A curriculum needs a difficulty for every task, and {plain[0].source or plain[0].id} has none. "
                "Give one in Task(difficulty=...) or a `difficulty` column of numbers, or use --curriculum history."
            )
        self.pools = levels(tasks) if self.active else {EVERYTHING: list(tasks)}
        self.level_of = {task.id: name for name, pool in self.pools.items() for task in pool}

    def shares(self, step: int, steps: int, past: Metrics) -> list[float]:
        """Each level's chance in `step` of `steps`. Only `adaptive` reads `past`, the run's metrics."""
        settings, count, progress = self._settings, len(self.pools), (step - 1) / max(steps - 1, 1)
        if settings.kind == "mixture":
            return mixture(count, progress, settings.sigma, settings.easiest_share)
        if settings.kind != "adaptive":
            return unlock(count, progress)

        def lately(name: str) -> list[float]:
            series = [past.get(f"level/{level}/{name}", []) for level in self.pools]
            return [sum(value for at, value in pairs if step - settings.window <= at < step) for pairs in series]

        return adaptive(lately("groups_with_signal"), lately("groups"))

    def draw(self, shares: Sequence[float], drawn: dict[str, int]) -> Task:
        """The next task, counted in `drawn`. None repeats until its pool is used up."""
        [level] = random.Random(derive_seed(self._seed, "level", sum(drawn.values()))).choices([*self.pools], shares)
        place = drawn.get(level, 0)
        drawn[level] = place + 1
        return self.pools[level][task_index(place, len(self.pools[level]), self._seed)]
