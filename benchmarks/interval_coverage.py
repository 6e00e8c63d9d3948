"""How often the 95% intervals hold the truth, and how often equal policies get a verdict, by simulation.

docs/measurements.md sums its tables up. Every scenario's true value is known in closed form.
"""

import argparse
import functools

import numpy as np

from grpoctl.reporting.differences import paired
from grpoctl.reporting.intervals import mean_interval

SIZES = (8, 30, 200)


def pass_fail(gained, lost):
    def draw(rng, tasks):
        luck = rng.random(tasks)
        return (luck >= gained) & (luck < gained + lost), luck < gained

    return draw, gained - lost


def graded(differing, lift):
    """On a share of the tasks B's score is drawn again, from a distribution whose mean is higher by `lift`."""

    def draw(rng, tasks):
        a = rng.beta(2, 2, tasks)
        return a, np.where(rng.random(tasks) < differing, rng.beta(2 + 4 * lift, 2 - 4 * lift, tasks), a)

    return draw, differing * lift


def four_tries(lift):
    def draw(rng, tasks):
        chance = rng.beta(1, 2, tasks)
        return rng.binomial(4, chance) / 4, rng.binomial(4, chance + lift * (1 - chance)) / 4

    return draw, lift * 2 / 3


def repaired(share):
    """A share of the tasks rise to full marks, and none falls."""

    def draw(rng, tasks):
        a = rng.random(tasks)
        return a, np.where(rng.random(tasks) < share, 1.0, a)

    return draw, share / 2


def unbounded(lift):
    return lambda rng, tasks: (rng.normal(50, 10, tasks), rng.normal(50 + lift, 10, tasks)), lift


def skewed(factor):
    return lambda rng, tasks: (rng.exponential(5, tasks), rng.exponential(5 * factor, tasks)), 5 * (factor - 1)


PAIRS = {
    "pass/fail, equal, 40% differ": pass_fail(0.2, 0.2),
    "pass/fail, equal, 10% differ": pass_fail(0.05, 0.05),
    "pass/fail, equal, 4% differ": pass_fail(0.02, 0.02),
    "pass/fail, 25% gained, 15% lost": pass_fail(0.25, 0.15),
    "pass/fail, 85% gained, 2% lost": pass_fail(0.85, 0.02),
    "pass/fail, 7% gained, 3% lost": pass_fail(0.07, 0.03),
    "pass/fail, 4% gained, 1% lost": pass_fail(0.04, 0.01),
    "pass/fail, 5% gained, none lost": pass_fail(0.05, 0),
    "4 tries a task, equal": four_tries(0),
    "4 tries a task, B better": four_tries(0.2),
    "graded, equal": graded(1, 0),
    "graded, equal, 10% differ": graded(0.1, 0),
    "graded, equal, 4% differ": graded(0.04, 0),
    "graded, B better": graded(1, 0.2),
    "graded, B better, 10% differ": graded(0.1, 0.2),
    "graded, 5% rise, none falls": repaired(0.05),
    "normal, equal": unbounded(0),
    "normal, B better": unbounded(20),
    "exponential, B twice A": skewed(2),
}
MEANS = {
    "pass/fail, 50%": (lambda rng, tasks: rng.random(tasks) < 0.5, 0.5),
    "pass/fail, 95%": (lambda rng, tasks: rng.random(tasks) < 0.95, 0.95),
    "graded": (lambda rng, tasks: rng.beta(2, 2, tasks), 0.5),
    "graded, near 0.9 with 5% at 0": (lambda rng, tasks: rng.beta(18, 2, tasks) * (rng.random(tasks) > 0.05), 0.855),
    "normal": (lambda rng, tasks: rng.normal(50, 10, tasks), 50),
    "exponential": (lambda rng, tasks: rng.exponential(5, tasks), 5),
}


@functools.lru_cache(maxsize=4096)
def compare(pairs):
    """Cached, since pass/fail trials repeat."""
    return paired(*({str(task): score for task, score in enumerate(side)} for side in zip(*pairs, strict=True)))


def pair_rates(scenario, tasks, trials):
    """The shares of trials whose interval holds the truth, and whose verdict is not `unclear`."""
    draw, truth = PAIRS[scenario]
    rng = np.random.default_rng([tasks, *scenario.encode()])
    covered = verdicts = 0
    for _ in range(trials):
        a, b = (side.astype(float).tolist() for side in draw(rng, tasks))
        found = compare(tuple(sorted(zip(a, b, strict=True))))
        covered += found.ci_low <= truth <= found.ci_high
        verdicts += found.verdict != "unclear"
    return covered / trials, verdicts / trials


def mean_coverage(scenario, tasks, trials):
    draw, truth = MEANS[scenario]
    rng = np.random.default_rng([tasks, *scenario.encode()])
    intervals = (mean_interval(draw(rng, tasks).astype(float).tolist()) for _ in range(trials))
    return sum(interval.low <= truth <= interval.high for interval in intervals) / trials


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1500)
    trials = parser.parse_args().trials
    sizes = [f"{tasks} tasks" for tasks in SIZES]
    row("difference: % covered (% with a verdict)", *sizes)
    row(*["---"] * 4)
    for scenario in PAIRS:
        rates = (pair_rates(scenario, tasks, trials) for tasks in SIZES)
        row(scenario, *(f"{100 * covered:.1f} ({100 * verdicts:.1f})" for covered, verdicts in rates))
    print()
    row("mean: % covered", *sizes)
    row(*["---"] * 4)
    for scenario in MEANS:
        row(scenario, *(f"{100 * mean_coverage(scenario, tasks, trials):.1f}" for tasks in SIZES))


if __name__ == "__main__":
    main()
