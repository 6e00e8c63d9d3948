"""Is policy B better than policy A on the same tasks?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, median, pstdev
from typing import Literal

from ..core.errors import UsageError
from .intervals import Z, is_pass_fail, score_interval, score_range, shares_of, t_quantile

Verdict = Literal["better", "worse", "unclear"]

ALPHA = 0.05
POWER = 0.8
GRID = 256
"""The most steps into which the test divides the largest difference, when there are many."""
COUNTING_BUDGET = 200_000_000
"""Additions that the exact test may take. Past it there are over a thousand differences."""


@dataclass(frozen=True)
class Difference:
    """B minus A. `better` means higher; `gained` and `lost` count tasks. One task gives no interval.

    The verdict is `unclear` exactly when `p_value` is 0.05 or more. With any other, the interval leaves out 0.
    """

    tasks: int
    mean_a: float
    mean_b: float
    delta: float
    ci_low: float | None
    ci_high: float | None
    p_value: float
    verdict: Verdict
    gained: int
    lost: int


def paired(a: Mapping[str, float], b: Mapping[str, float]) -> Difference:
    """Compare two policies' scores, by task id, on the tasks that both have."""
    shared = sorted(a.keys() & b.keys())
    if not shared:
        raise UsageError("The runs have no scored task in common. Evaluate both on the same split and seeds.")
    before, after = [a[task] for task in shared], [b[task] for task in shared]
    changes = [change(old, new) for old, new in zip(before, after, strict=True)]
    delta, p_value = fmean(changes), sign_flip(changes)
    low = high = None
    if len(shared) > 1:
        low, high = _interval(changes, before + after)
        # On a few pass/fail changes the exact test cannot spend its 5%. Widened to match, the interval would be 98%.
        if p_value < ALPHA or not is_pass_fail(before + after):
            low, high = _agree_with_test(low, high, delta, p_value)
    return Difference(
        tasks=len(shared),
        mean_a=fmean(before),
        mean_b=fmean(after),
        delta=delta,
        ci_low=low,
        ci_high=high,
        p_value=p_value,
        verdict="unclear" if p_value >= ALPHA else "better" if delta > 0 else "worse",
        gained=sum(value > 0 for value in changes),
        lost=sum(value < 0 for value in changes),
    )


def fewest_for_a_verdict(alpha: float = ALPHA) -> int:
    """With fewer tasks that differ, the sign-flip test cannot give a p under `alpha`."""
    return math.floor(math.log2(2 / alpha)) + 1


def tasks_needed(a: Mapping[str, float], b: Mapping[str, float], alpha: float = ALPHA) -> int | None:
    """How many tasks in all give a verdict 4 times in 5, if the truth is as these tasks have it. None if they tie.

    From the normal approximation to the test's statistic, sum / sqrt(sum of squares), by the delta method.
    """
    changes = [change(a[task], b[task]) for task in a.keys() & b.keys()]
    moved = [abs(value) for value in changes if value]
    if not moved or abs(mean := fmean(changes)) < 1e-9 * max(moved):
        return None
    square, z = fmean(value**2 for value in changes), NormalDist().inv_cdf
    spread = z(1 - alpha / 2) * math.sqrt(square) + z(POWER) * pstdev(c - mean * c**2 / (2 * square) for c in changes)
    continuity = 2 * min(moved) / abs(mean)
    # However large the changes, a verdict takes so many tasks that differ, and their number is itself a matter of luck.
    fewest, share = fewest_for_a_verdict(alpha), len(moved) / len(changes)
    enough_differ = (fewest + z(POWER) * math.sqrt(fewest * (1 - share))) / share
    return math.ceil(max((spread / mean) ** 2 + continuity, enough_differ, len(changes) + 1))


def change(old: float, new: float) -> float:
    """New minus old, with 0 for rounding error (0.3 against 0.1 + 0.2), since the test is blind to scale."""
    return 0.0 if math.isclose(old, new, abs_tol=1e-12) else float(new - old)


def sign_flip(changes: Sequence[float]) -> float:
    """Fisher's two-sided randomisation test: the chance of so large a total if each sign were a coin toss."""
    import numpy as np

    moved = [value for value in changes if value]
    total = math.fsum(moved)
    if not total:
        return 1.0
    sizes = _whole_steps([abs(value) for value in moved])
    against = sum(size for size, value in zip(sizes, moved, strict=True) if (value > 0) != (total > 0))
    if against * len(sizes) > COUNTING_BUDGET:
        return math.erfc(abs(total) / math.hypot(*moved) / math.sqrt(2))
    chance = np.zeros(against + 1)  # Of each total that the minority sign might have, up to the one seen.
    chance[0] = 1.0
    for size in sizes:
        chance[size:] = chance[size:] + chance[:-size]
        chance *= 0.5
    return min(1.0, 2 * float(chance.sum()))


def _whole_steps(sizes: Sequence[float]) -> list[int]:
    """Sizes as multiples of a step that they share (pass/fail, eighths), else rounded to a fine one.

    Rounding never looks at the signs, so the test stays exact: it is then a test of the rounded differences.
    """
    largest = max(sizes)
    ratios = {size / largest for size in sizes}
    fitting = (n for n in range(1, GRID) if all(abs(ratio * n - round(ratio * n)) < 1e-6 for ratio in ratios))
    steps = next(fitting, max(GRID, 2**20 // len(sizes) ** 2))
    return [max(1, round(size / largest * steps)) for size in sizes]


def _interval(changes: Sequence[float], scores: Sequence[float]) -> tuple[float, float]:
    tasks = len(changes)
    shares = shares_of(changes, [1.0] * tasks)
    if is_pass_fail(scores):
        return score_interval(shares, tasks, (-1.0, 1.0), Z)
    lowest, highest = score_range(scores)
    usual = median(changes)
    unusual = [abs(value - usual) for value in changes if change(usual, value)]
    # A few changes say little about how large the next could be, so the scores' own range stands in.
    reach = max([(highest - lowest) / (len(unusual) + 1), *unusual])
    low, high = score_interval(shares, tasks, (usual - reach, usual + reach), t_quantile(tasks - 1))
    return (max(low, -1.0), min(high, 1.0)) if (lowest, highest) == (0, 1) else (low, high)


def _agree_with_test(low: float, high: float, delta: float, p_value: float) -> tuple[float, float]:
    """Move a bound so that 0 is inside as the test decides: the interval is approximate, and the test exact."""
    if p_value >= ALPHA:
        return min(low, 0.0), max(high, 0.0)
    if low > 0 or high < 0:
        return low, high
    # The bound that a normal estimate with this p-value would have.
    bound = delta * (1 + Z / NormalDist().inv_cdf(max(p_value, 1e-300) / 2))
    return (bound, high) if delta > 0 else (low, bound)
