"""95% intervals for a mean over tasks. Standard library only, so that `show` starts quickly."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Z = 1.959963984540054
"""The normal distribution's 97.5% point."""


@dataclass(frozen=True)
class Interval:
    """A mean with its 95% interval. `low` and `high` are None under two tasks."""

    mean: float
    low: float | None
    high: float | None


def mean_interval(task_means: Sequence[float], weights: Sequence[float] | None = None) -> Interval:
    """The mean of one score a task, for at least one task. `weights` are the tasks' episode counts."""
    weights = [1.0] * len(task_means) if weights is None else weights
    mean = math.fsum(score * weight for score, weight in zip(task_means, weights, strict=True)) / sum(weights)
    if len(task_means) < 2:
        return Interval(mean, None, None)
    tasks = sum(weights) ** 2 / sum(weight**2 for weight in weights)  # Kish's effective sample size.
    shares = shares_of(task_means, weights)
    ends = score_range(task_means)
    quantile = Z if is_pass_fail(task_means) else t_quantile(round(tasks) - 1)
    low, high = score_interval(shares, tasks, ends, quantile)
    if ends != (0, 1):
        # A score interval barely leaves the range that was seen, which is too narrow for a few unbounded scores.
        variance = sum(share * (score - mean) ** 2 for score, share in shares.items())
        margin = quantile * math.sqrt(variance / (tasks - 1))
        low, high = min(low, mean - margin), max(high, mean + margin)
    return Interval(mean, min(low, mean), max(high, mean))


def is_pass_fail(scores: Sequence[float]) -> bool:
    return set(scores) <= {0, 1}


def score_range(scores: Sequence[float]) -> tuple[float, float]:
    """What a task that was not drawn might score: 0 to 1 if that holds every score, else the range that was seen."""
    lowest, highest = min(scores), max(scores)
    if lowest >= -1e-9 and highest <= 1 + 1e-9:
        return 0.0, 1.0
    if math.isclose(lowest, highest):
        return min(lowest, 0.0), max(highest, 0.0)
    return lowest, highest


def shares_of(scores: Sequence[float], weights: Sequence[float]) -> dict[float, float]:
    """Each distinct score with its share of the weight."""
    total = sum(weights)
    shares: dict[float, float] = defaultdict(float)
    for score, weight in zip(scores, weights, strict=True):
        shares[score] += weight / total
    return shares


def score_interval(
    shares: Mapping[float, float], tasks: float, ends: tuple[float, float], quantile: float
) -> tuple[float, float]:
    """The means that Pearson's test accepts, each under the likeliest distribution within `ends` that has it.

    For 0 and 1 this is Wilson's (1927) interval, and for -1, 0 and 1 it is Tango's (1998).
    """
    pull = quantile**2 / (tasks + quantile**2)
    mirrored = {-score: share for score, share in shares.items()}
    return max(ends[0], _lower_bound(shares, ends[0], pull)), min(ends[1], -_lower_bound(mirrored, -ends[1], pull))


def _lower_bound(shares: Mapping[float, float], floor: float, pull: float) -> float:
    """The lowest mean that Pearson's test accepts, by bisection.

    The likeliest distribution with a lower mean weights each score by 1 / (score - pole), for a pole <= `floor`.
    Pearson's statistic is at its limit where the harmonic mean of those distances is 1 - `pull` of their mean. If it
    is not even with the pole at `floor`, the weight that is left goes to `floor` itself, which no task scored.
    """
    mean = math.fsum(score * share for score, share in shares.items())
    room = mean - min(floor, *shares)
    if room <= 0:
        return mean
    offsets = [((score - mean) / room, share) for score, share in shares.items()]
    accepted, rejected = 0.0, 1.0  # Values of room / (mean - pole).
    for _ in range(36):
        nearness = (accepted + rejected) / 2
        if sum(share / (1 + nearness * offset) for offset, share in offsets) * (1 - pull) < 1:
            accepted = nearness
        else:
            rejected = nearness
    return mean - pull * room / rejected


def t_quantile(degrees: int) -> float:
    """Student's 97.5% point, to 4 digits (Abramowitz and Stegun 26.7.5): SciPy is too slow to import."""
    if degrees <= 4:
        return (12.7062, 4.30265, 3.18245, 2.77645)[max(degrees, 1) - 1]
    terms = (
        Z,
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
        (79 * Z**9 + 776 * Z**7 + 1482 * Z**5 - 1920 * Z**3 - 945 * Z) / 92160,
    )
    return math.fsum(term / degrees**power for power, term in enumerate(terms))
