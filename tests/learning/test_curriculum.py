from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from grpoctl import Task
from grpoctl.core.settings import CurriculumSettings
from grpoctl.core.task import MOST_LEVELS, levels
from grpoctl.learning.curriculum import Curriculum, mixture, unlock

TASKS = [Task(f"{level}-{n}", difficulty=level) for level in (3, 1, 2) for n in range(5)]


def test_the_mixture_is_a_gaussian_that_moves_from_easiest_to_hardest():
    density = norm.pdf([0, 1, 2], 0, 0.5)
    assert mixture(3, 0, 0.5, 0.1) == pytest.approx(density / density.sum())
    assert mixture(3, 1, 0.5, 0.1) == pytest.approx([0.1, *(0.9 * density[1::-1] / density[:2].sum())])


@given(st.integers(1, 6), st.floats(0, 1), st.floats(0.001, 10))
def test_the_easiest_level_keeps_its_share(count, progress, sigma):
    shares = mixture(count, progress, sigma, 0.1)
    assert shares[0] >= 0.1 and sum(shares) == pytest.approx(1)


def test_levels_unlock_in_turn():
    assert [unlock(3, progress) for progress in (0, 0.3, 0.4, 1)] == [[1, 0, 0], [1, 0, 0], [0.5, 0.5, 0], [1 / 3] * 3]


def test_adaptive_favours_levels_that_lately_had_signal():
    curriculum = Curriculum(TASKS, CurriculumSettings(kind="adaptive", window=2), 0)
    past = {
        "level/1/groups": [(1, 50), (2, 3), (3, 3)],
        "level/1/groups_with_signal": [(1, 50), (2, 0), (3, 0)],
        "level/2/groups": [(3, 6), (4, 9)],
        "level/2/groups_with_signal": [(3, 6), (4, 0)],
    }
    assert curriculum.shares(4, 10, past) == pytest.approx([1 / 12, 7 / 12, 4 / 12])


@given(st.integers(0, 100))
def test_draws_follow_the_shares_and_no_task_repeats_until_its_pool_is_used_up(seed):
    curriculum, drawn = Curriculum(TASKS, CurriculumSettings(kind="mixture"), seed), {}
    order = [curriculum.draw([0.8, 0.2, 0], drawn) for _ in range(100)]
    assert drawn == Counter(str(task.difficulty) for task in order) and 60 < drawn["1"] < 95 and "3" not in drawn
    for level in (1, 2):
        ids = [task.id for task in order if task.difficulty == level]
        assert all(len(set(ids[at : at + 5])) == len(ids[at : at + 5]) for at in range(0, len(ids), 5))


@given(st.lists(st.integers(-50, 50), min_size=1))
def test_levels_hold_each_task_once_and_in_order(difficulties):
    pools = list(levels(Task(str(n), difficulty=value) for n, value in enumerate(difficulties)).values())
    values = [sorted(task.difficulty for task in pool) for pool in pools]
    assert [value for pool in values for value in pool] == sorted(difficulties)
    assert len(pools) == len(set(difficulties)) or 1 <= len(pools) <= MOST_LEVELS < len(set(difficulties))


def test_the_settings_shape_the_mixture():
    settings = CurriculumSettings(kind="mixture", sigma=2, easiest_share=0.4)
    density = norm.pdf([1, 0], 0, 2)
    assert Curriculum(TASKS, settings, 0).shares(9, 9, {}) == pytest.approx([0.4, *(0.6 * density / density.sum())])
