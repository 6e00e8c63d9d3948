"""How often a run on five sources names one as better or worse, by simulation: with no true change, and with a loss.

Prints a table of docs/measurements.md. The sources' scores are drawn as in interval_coverage.py.
"""

import argparse

import numpy as np
from interval_coverage import PAIRS, pass_fail, row

from grpoctl.reporting.differences import ALPHA, sign_flip
from grpoctl.reporting.verdicts import mixed_change

SIZES = (16, 64)
WEIGHTS = {"a": 4.0, "b": 2.0, "c": 1.0, "d": 1.0, "watched": 0.0}
VARIED = ("pass/fail, equal, 40% differ", "4 tries a task, equal", "graded, equal", "normal, equal")
MIXTURES = {
    "no change, pass/fail": [PAIRS["pass/fail, equal, 40% differ"]] * 5,
    "no change, graded": [PAIRS["graded, equal"]] * 5,
    "no change, five kinds and scales": [*map(PAIRS.get, VARIED), PAIRS["pass/fail, equal, 10% differ"]],
    "the source of weight 0 loses 35% of its tasks and gains 5%": [*map(PAIRS.get, VARIED), pass_fail(0.05, 0.35)],
}


def rates(mixture, tasks, trials):
    """The shares of runs that name a source wrongly, would do so uncorrected, and name one rightly as worse.

    Then, of the weighted mean: the shares with a verdict, and with an interval that holds the truth, which is 0.
    """
    sources = dict(zip(WEIGHTS, MIXTURES[mixture], strict=True))
    unchanged = [name for name, (_, truth) in sources.items() if not truth]
    rng, counts = np.random.default_rng([tasks, *mixture.encode()]), np.zeros(5)
    for _ in range(trials):
        means = {
            name: tuple({str(task): float(score) for task, score in enumerate(side)} for side in draw(rng, tasks))
            for name, (draw, _) in sources.items()
        }
        change = mixed_change(means, WEIGHTS)
        counts += [
            any(change["by_source"][name]["verdict"] != "unclear" for name in unchanged),
            any(sign_flip([b[task] - a[task] for task in a]) < ALPHA for a, b in map(means.get, unchanged)),
            any(name not in unchanged for name in change["worse_sources"]),
            change["verdict"] != "unclear",
            change["ci_low"] <= 0 <= change["ci_high"],
        ]
    return dict(zip(("wrong", "uncorrected", "caught", "mean", "covered"), counts / trials, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    row(
        "five sources",
        "tasks each",
        "% name one wrongly",
        "uncorrected",
        "% catch it",
        "% verdict on the mean",
        "% covered",
    )
    row(*["---"] * 7)
    for mixture in MIXTURES:
        for tasks in SIZES:
            row(mixture, str(tasks), *(f"{100 * rate:.1f}" for rate in rates(mixture, tasks, trials).values()))


if __name__ == "__main__":
    main()
