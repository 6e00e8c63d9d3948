"""The rule of `--curriculum history`."""

from collections import Counter

import pytest
from learning.simulated_policy import WORLDS, groups_to_learn

from grpoctl.core.task import Task
from grpoctl.learning.history import History, Spread, revisits, spreads

MIXED, TIED = [0.0, 1.0] * 4, [1.0] * 8


def history_of(groups, tasks="abcd", half_life=10):
    history = History([Task(task) if isinstance(task, str) else task for task in tasks], 8, half_life)
    history.add(spreads(groups), trained=False)
    return history


@pytest.mark.parametrize(("world", "most"), list(zip(WORLDS, [0.55, 0.3, 0.2, 0.6, 1.2, 0.7], strict=True)))
def test_a_simulated_policy_learns_from_fewer_groups_where_many_tie_and_loses_little_where_none_do(world, most):
    history, uniform = (sum(groups_to_learn(WORLDS[world], seed, on) for seed in range(12)) for on in (True, False))
    print(f"{world}: {history / uniform:.2f}")
    assert history < most * uniform


def test_errors_and_rounding_are_told_from_ties_and_signal():
    groups = [("a", []), ("b", [1.0]), ("c", [0.3, 0.1 + 0.2]), ("d", [1.0, 2.0, 6.0])]
    assert spreads(groups) == [Spread("c", 2, 0.0), Spread("d", 3, 7.0)]
    signal, tied, tied_by_two, failed = history_of([("a", MIXED), ("b", TIED), ("c", TIED[:2]), ("d", [])]).expected()
    assert signal > failed > tied_by_two > tied > 0


def test_draws_follow_the_square_of_the_expected_variance_and_skip_what_the_step_has():
    history = history_of([("a", MIXED), ("b", TIED), ("c", [0.0] * 7 + [1.0])])
    counts, squares = Counter(history.draw(seed).id for seed in range(4000)), history.expected() ** 2
    assert [counts[name] / 4000 for name in "abcd"] == pytest.approx(squares / squares.sum(), abs=0.02)
    assert {history.draw(seed, "acd").id for seed in range(20)} == {"b"} and history.draw(0, "abcd") is None


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1000, -5000)])
def test_continuous_rewards_count_by_how_much_they_differ_in_any_unit(scale, shift):
    groups = [("a", [0.1, 0.9, 0.4]), ("b", [0.50, 0.51, 0.52])]
    moved = [(name, [reward * scale + shift for reward in rewards]) for name, rewards in groups]
    draws = [[history.draw(seed).id for seed in range(200)] for history in map(history_of, (groups, moved))]
    assert draws[0] == draws[1] and draws[0].count("a") > 3 * draws[0].count("b")


def test_one_wild_reward_does_not_take_over():
    names = [str(place) for place in range(40)]
    history = history_of([(name, [0.0, -1000.0] * 4 if name == "0" else MIXED) for name in names], names)
    assert history.expected().max() == pytest.approx(history.expected().min())


def test_results_fade_only_as_the_policy_moves():
    history = history_of([("a", MIXED), ("b", TIED)])
    for _ in range(50):
        history.add(spreads([("c", TIED)]))
    assert history.expected()[0] > 10 * history.expected()[1]
    for _ in range(100):
        history.add(spreads([("c", MIXED)]))
    assert history.expected()[0] == pytest.approx(history.expected()[1], rel=0.01)


@pytest.mark.parametrize("label", [lambda n: {"scenario": "xy"[n % 2]}, lambda n: {"difficulty": n % 2}])
def test_an_unplayed_task_is_judged_by_its_scenario_or_level(label):
    tasks = [Task(str(n), **label(n)) for n in range(12)]
    *_, like_the_mixed, like_the_tied = history_of(
        [(str(n), TIED if n % 2 else MIXED) for n in range(10)], tasks
    ).expected()
    assert like_the_mixed > 5 * like_the_tied > 0


def test_each_tie_halves_the_chance_of_its_kind_until_that_has_signal_again():
    tasks = [Task(f"{kind}{n}", scenario=kind) for kind in "xy" for n in range(9)]
    history = history_of([("x0", MIXED), ("y0", MIXED)], tasks)

    def discount():
        x, y = (history.expected() ** 2).reshape(2, 9).sum(axis=1)
        drawn = Counter(history.draw(seed).scenario for seed in range(4000))
        return drawn["x"] / drawn["y"] / (x / y)

    history.add(spreads([("x1", TIED), ("x2", TIED)]))
    assert discount() == pytest.approx(1 / 4, rel=0.15)
    history.add(spreads([("x3", MIXED), ("x4", TIED)]))
    assert discount() == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("share", [0.01, 0.25, 0.3, 1])
def test_the_uniform_share_is_kept(share):
    assert sum(revisits(place, share) for place in range(1000)) == round(1000 * share)
