import itertools
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats

from grpoctl.core.errors import UsageError
from grpoctl.reporting.differences import paired, sign_flip, tasks_needed

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "interval_coverage.py"))


def compare(pairs):
    return paired(*({str(task): score for task, score in enumerate(side)} for side in zip(*pairs, strict=True)))


def pass_fail(gained, lost, tasks):
    return compare([(0, 1)] * gained + [(1, 0)] * lost + [(1, 1)] * (tasks - gained - lost))


@pytest.mark.parametrize(
    ("gained", "lost", "p_value", "verdict"),
    [(2, 0, 0.5, "unclear"), (15, 3, 0.0075, "better"), (3, 15, 0.0075, "worse"), (0, 0, 1, "unclear")],
)
def test_pass_fail_gets_mcnemars_exact_test(gained, lost, p_value, verdict):
    found = pass_fail(gained, lost, 30)
    assert (round(found.p_value, 4), found.verdict, found.gained, found.lost) == (p_value, verdict, gained, lost)
    assert found.delta == pytest.approx((gained - lost) / 30)


@pytest.mark.parametrize(("gained", "lost"), [(15, 3), (2, 0), (0, 0), (29, 0), (4, 6)])
def test_pass_fail_bounds_solve_tangos_score_equation(gained, lost):
    def score(delta, n=30):
        linear = -gained - lost + (2 * n - gained + lost) * delta
        loss = (math.sqrt(linear**2 + 8 * n * lost * delta * (1 - delta)) - linear) / (4 * n)
        return (gained - lost - n * delta) / math.sqrt(n * (2 * loss + delta * (1 - delta)))

    found = pass_fail(gained, lost, 30)
    assert (score(found.ci_low), score(found.ci_high)) == pytest.approx((1.959964, -1.959964))


@pytest.mark.parametrize(("digits", "tolerance"), [(1, 1e-9), (12, 1e-3)])
def test_graded_p_values_match_trying_every_sign(digits, tolerance):
    changes = np.random.default_rng(0).normal(0.2, 0.5, 12).round(digits)
    totals = np.array(list(itertools.product((-1, 1), repeat=12))) @ changes
    expected = np.mean(abs(totals) >= abs(changes.sum()) - 1e-9)
    assert compare([(0.0, value) for value in changes]).p_value == pytest.approx(expected, abs=tolerance)


def test_thousands_of_graded_tasks_agree_with_the_paired_t_test():
    a, b = np.random.default_rng(1).normal([[0], [0.04]], 1, (2, 5000))
    found, expected = compare(zip(a, b, strict=True)), stats.ttest_rel(b, a)
    assert found.p_value == pytest.approx(expected.pvalue, abs=1e-3)
    assert (found.ci_low, found.ci_high) == pytest.approx(expected.confidence_interval(), abs=1e-3)


def test_rounding_error_is_not_a_gain():
    found = compare([(0.3, 0.1 + 0.2)] * 50)
    assert (found.gained, found.verdict) == (0, "unclear")


def test_only_shared_tasks_count():
    found = paired({"x": 0.25, "y": 9}, {"x": 1, "z": 9})
    assert (found.tasks, found.mean_a, found.mean_b, found.ci_low, found.verdict) == (1, 0.25, 1, None, "unclear")
    with pytest.raises(UsageError, match="no scored task in common"):
        paired({"x": 1}, {"y": 1})


SCORES = [st.sampled_from([0, 1]), st.sampled_from([0, 0.25, 1]), st.floats(0, 1), st.floats(-1e6, 1e6)]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.one_of([st.lists(st.tuples(score, score), min_size=2, max_size=30) for score in SCORES]))
@example([(0, 1)] * 5)
@example([(0, 1)] * 32)
@example([(0.2, 0.21)] * 8)
@example([(0, 0.01)] * 6 + [(0, 1)])
def test_verdict_interval_and_p_value_agree_and_swapping_mirrors_them(pairs):
    found, swapped = compare(pairs), compare([pair[::-1] for pair in pairs])
    if found.verdict != "unclear" or not {score for pair in pairs for score in pair} <= {0, 1}:
        assert found.verdict == ("better" if found.ci_low > 0 else "worse" if found.ci_high < 0 else "unclear")
    assert (found.verdict == "unclear") == (found.p_value >= 0.05)
    assert found.ci_low - 1e-9 <= found.delta <= found.ci_high + 1e-9
    assert found.ci_low < found.ci_high
    assert (swapped.p_value, -swapped.ci_high) == pytest.approx((found.p_value, found.ci_low))


@pytest.mark.parametrize("tasks", [8, 30, 200])
@pytest.mark.parametrize(
    ("gain", "loss"), [(0.2, 0.2), (0.05, 0.05), (0.02, 0.02), (0.25, 0.15), (0.04, 0.01), (0.05, 0)]
)
def test_pass_fail_coverage_summed_over_every_likely_outcome(gain, loss, tasks):
    counts = np.array([(g, n, tasks - g - n) for g in range(tasks + 1) for n in range(tasks + 1 - g)])
    chances = stats.multinomial.pmf(counts, tasks, [gain, loss, 1 - gain - loss])
    likely = chances > 2e-5
    found = [pass_fail(gained, lost, tasks) for gained, lost, _ in counts[likely]]
    covered = chances[likely] @ [one.ci_low <= gain - loss <= one.ci_high for one in found]
    left_out = chances[~likely].sum()
    assert covered >= 0.93
    if gain == loss:
        assert chances[likely] @ [one.verdict != "unclear" for one in found] + left_out <= 0.05
    if tasks == 200:
        assert covered + left_out <= 0.97


@pytest.mark.parametrize(
    ("scenario", "tasks", "trials"),
    [
        ("graded, B better", 8, 3000),
        ("graded, B better", 30, 1000),
        ("graded, 5% rise, none falls", 30, 300),
        ("graded, B better, 10% differ", 200, 1000),
    ],
)
def test_graded_coverage_by_simulation(scenario, tasks, trials):
    covered, _ = SIMULATION["pair_rates"](scenario, tasks, trials)
    assert 0.93 <= covered <= (0.97 if tasks == 200 else 1)


def test_equal_graded_policies_seldom_get_a_verdict():
    assert SIMULATION["pair_rates"]("graded, equal", 30, 1000)[1] <= 0.06


@pytest.mark.parametrize(
    "changes", [[1] * 2 + [0] * 28, [1] * 8 + [-1] * 4 + [0] * 18, [0.3, -0.2, 0.5, 0.1, -0.35, 0.25], [0.5, 0.1, 0, 0]]
)
def test_the_tasks_needed_give_a_verdict_about_4_times_in_5(changes):
    tasks = tasks_needed(dict.fromkeys(range(len(changes)), 0), dict(enumerate(changes)))
    draws = np.random.default_rng(0).choice(changes, (300, tasks))
    assert 0.75 <= np.mean([sign_flip(draw.tolist()) < 0.05 for draw in draws]) <= 0.97
