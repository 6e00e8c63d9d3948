import importlib
from pathlib import Path

import pytest
from scipy import stats

from grpoctl.reporting.verdicts import headline, holm, mixed_change


def flips(gained, lost, same=0, top=1.0):
    """Each side's scores on tasks that are passed or failed."""
    pairs = [(0.0, top)] * gained + [(top, 0.0)] * lost + [(0.0, 0.0)] * same
    return tuple({f"t{n}": pair[side] for n, pair in enumerate(pairs)} for side in (0, 1))


def exact(gained, lost):
    return stats.binomtest(gained, gained + lost).pvalue


def test_each_source_has_a_verdict_corrected_for_their_number():
    means = {"maths": flips(20, 0), "code": flips(0, 7, 3), "tools": flips(6, 0), "chat": flips(3, 3)}
    change = mixed_change(means, {"maths": 1, "code": 0, "tools": 1, "chat": 1})
    sources = change["by_source"].values()
    expected = [4 * exact(20, 0), 3 * exact(0, 7), 2 * exact(6, 0), 1]
    assert [source["p_value"] for source in sources] == pytest.approx(expected)
    assert exact(6, 0) < 0.05 and [source["verdict"] for source in sources] == ["better", "worse", "unclear", "unclear"]
    assert headline(change) == "better overall, but worse on code"
    twice = holm([change, mixed_change(means, dict.fromkeys(means, 1))])
    assert change["by_source"]["code"]["p_value"] == pytest.approx(6 * exact(0, 7))
    assert [headline(each) for each in twice] == ["better", "unclear"]


def test_the_mean_goes_by_the_weights_and_not_by_the_number_of_tasks():
    means = {"few": flips(0, 4, 1), "many": flips(10, 0, 90), "watched": flips(50, 0, top=100.0)}
    change = mixed_change(means, {"few": 3, "many": 1, "watched": 0})
    assert (change["mean_a"], change["mean_b"]) == pytest.approx((0.75 * 0.8, 0.25 * 0.1))
    assert (change["tasks"], change["gained"], change["lost"]) == (105, 10, 4)
    terms = [[-0.75 / 5] * 4 + [0.25 / 100] * 10]
    oracle = stats.permutation_test(terms, lambda x, axis: x.sum(axis), permutation_type="samples", n_resamples=2**14)
    assert change["p_value"] == pytest.approx(oracle.pvalue)
    assert mixed_change({"watched": means["watched"]}, {"watched": 0})["delta"] == 100


def test_with_five_sources_and_no_true_change_few_runs_name_any(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    rates = importlib.import_module("source_verdicts").rates("no change, five kinds and scales", tasks=30, trials=250)
    assert rates["wrong"] <= 0.06 < rates["uncorrected"]
