"""Telling a lasting fall in a run's training reward from the noise between its steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from .symptoms import WINDOW, Symptoms

UNLIKELY = 0.01


@dataclass(frozen=True)
class Fall:
    """The mean rewards of the steps up to `last_good`, and of those that follow it."""

    last_good: int
    before: float
    after: float


def lasting_fall(run: Symptoms) -> Fall | None:
    """The earliest fall that chance cannot explain, and after which no step got half-way back from the bottom."""
    names = map(run.unbiased, ("reward", "groups_with_signal", "groups"))
    reward, signal, groups = (run.metrics.get(name, {}) for name in names)
    steps = [step for step in run.steps if step in reward and step in groups]
    seen = [*run.reward_range, *reward.values()]
    lowest, span = min(seen), max(seen) - min(seen)
    fall, best_since = None, -math.inf
    for place in reversed(range(1, len(steps))):
        best_since = max(best_since, reward[steps[place]])
        if reward[steps[place - 1]] <= best_since or place == len(steps) - 1:  # One step may have drawn hard tasks.
            continue
        sides = steps[max(0, place - WINDOW) : place], steps[place : place + WINDOW]
        before, after = (fmean(reward[step] for step in side) for side in sides)
        # As if each group had the lowest reward or the highest, which is the most that groups can vary.
        won = {step: groups[step] * (reward[step] - lowest) / span for side in sides for step in side}
        halved = best_since < (lowest + before) / 2 < reward[steps[place - 1]]
        if halved and min(_chance(counts, groups, *sides) for counts in (won, signal)) < UNLIKELY:
            fall = Fall(steps[place - 1], before, after)
    return fall


def _chance(
    counts: Mapping[int, float], groups: Mapping[int, float], before: Sequence[int], after: Sequence[int]
) -> float:
    """Fisher's exact test, one-sided: how likely so few of the counted groups are to come `after` by chance."""
    (early, of_early), (late, of_late) = (
        [round(sum(series[step] for step in side)) for series in (counts, groups)] for side in (before, after)
    )
    ways = sum(math.comb(of_late, n) * math.comb(of_early, early + late - n) for n in range(late + 1))
    return ways / math.comb(of_early + of_late, early + late)
