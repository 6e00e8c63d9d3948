import dataclasses
import json
import math
import subprocess
import sys
from statistics import fmean

import pytest
from scipy import stats

from grpoctl.core.episode import Episode, Turn
from grpoctl.core.errors import UsageError
from grpoctl.core.messages import Message
from grpoctl.core.task import Task
from grpoctl.reporting.intervals import Interval, mean_interval, t_quantile
from grpoctl.reporting.statistics import pass_chances, summarise, task_means


def played(task, reward, **fields):
    return Episode(Task(str(task)), reward=reward, **{"graded": True, "success": reward == 1, **fields})


def pass_at_k(episodes, k):
    chances = pass_chances(episodes, k)
    return fmean(chances.values()) if chances else None


def broken(task):
    return played(task, None, success=None, outcome="error", error="the grader raised")


def test_errors_are_counted_beside_both_success_rates():
    found = summarise([played(task, float(task < 4)) for task in range(7)] + [broken(task) for task in (7, 8, 9)])
    assert (found.episodes, found.tasks, found.scored, found.errors) == (10, 10, 7, 3)
    assert (found.mean_reward, found.success_rate, found.success_rate_all) == pytest.approx((4 / 7, 4 / 7, 0.4))
    assert found.outcomes == {"finished": 7, "error": 3}


def test_more_samples_of_the_same_tasks_do_not_narrow_the_interval():
    found = summarise([played(task, float(task < 2)) for task in range(4) for _ in range(100)])
    wilson = stats.binomtest(2, 4).proportion_ci(method="wilson")
    assert (found.ci_low, found.ci_high) == pytest.approx(wilson)
    assert (found.success_low, found.success_high) == pytest.approx(wilson)


def test_a_task_with_most_of_the_episodes_moves_the_mean_and_widens_the_interval():
    found = summarise([played("often", 1.0)] * 180 + [played(task, 0.0) for task in range(20)])
    assert found.mean_reward == pytest.approx(0.9)
    assert found.ci_low < 0.3
    assert 0.9 < found.ci_high <= 1


def test_an_episode_that_awaits_its_grade_is_not_scored():
    found = summarise([played("a", 1.0), played("b", 0.0, graded=False)])
    assert (found.episodes, found.scored, found.errors, found.mean_reward) == (2, 1, 0, 1.0)


def test_an_episode_cut_off_before_success_was_decided_is_a_failure():
    assert summarise([played("a", 1.0), played("b", 0.0, success=None, outcome="max_tokens")]).success_rate == 0.5


def test_an_environment_without_success_has_no_success_figures():
    episodes = [played(task, 0.5, success=None) for task in "ab"]
    found = summarise(episodes)
    assert {found.success_rate, found.success_rate_all, found.success_low, pass_at_k(episodes, 1)} == {None}
    with pytest.raises(UsageError, match="record no success"):
        task_means(episodes, "success")


@pytest.mark.parametrize("episodes", [[], [broken("a")], [played("a", None)], [played("a", math.nan)]])
def test_a_summary_of_nothing_scored_is_strict_json(episodes):
    found = json.loads(json.dumps(dataclasses.asdict(summarise(episodes)), allow_nan=False))
    assert (found["scored"], found["mean_reward"], found["ci_low"], found["mean_tokens"]) == (0, None, None, None)


def test_each_metric_is_averaged_by_task_over_scored_episodes():
    turn = Turn((1,), (2, 3, 4), (0.0, 0.0, 0.0))
    episodes = [
        played("a", 1.0, turns=(turn,), parts={"format": 0.25}),
        played("a", 0.5, turns=(turn, turn), parts={"format": 0.75}),
        broken("a"),
        played("b", 0.0, turns=(turn,)),
    ]
    assert {name: task_means(episodes, name) for name in ("reward", "success", "tokens", "turns", "format")} == {
        "reward": {"a": 0.75, "b": 0},
        "success": {"a": 0.5, "b": 0},
        "tokens": {"a": 4.5, "b": 3},
        "turns": {"a": 1.5, "b": 1},
        "format": {"a": 0.5},
    }
    assert (summarise(episodes).parts, summarise(episodes).mean_tokens) == ({"format": 0.5}, 4)
    with pytest.raises(UsageError, match="Did you mean 'format'"):
        task_means(episodes, "formt")


def test_turns_without_tokens_are_the_replies_after_the_prompt():
    messages = tuple(Message(role, "text") for role in ["user", "assistant"] * 3)
    assert task_means([played("a", 1.0, messages=messages, prompt_messages=3)], "turns") == {"a": 2}


def test_pass_at_k_uses_the_tasks_with_enough_scored_episodes():
    episodes = [played("a", reward) for reward in (1.0, 0.0, 0.0, 0.0)] + [played("b", 1.0), broken("b")]
    assert [pass_at_k(episodes, k) for k in (1, 2, 4, 5)] == [0.625, 0.5, 1, None]
    with pytest.raises(UsageError, match="1 or more"):
        pass_at_k(episodes, 0)


@pytest.mark.parametrize(("passes", "tasks"), [(32, 32), (0, 32), (1, 2), (7, 30), (199, 200)])
def test_pass_fail_scores_get_wilsons_interval(passes, tasks):
    found = mean_interval([1.0] * passes + [0.0] * (tasks - passes))
    assert (found.low, found.high) == pytest.approx(stats.binomtest(passes, tasks).proportion_ci(method="wilson"))


def test_a_few_unbounded_scores_get_students_interval():
    scores = [97.0, 99.0, 100.0, 101.0, 103.0]
    found = mean_interval(scores)
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(scores, 0).confidence_interval())


@pytest.mark.parametrize("score", [-1.0, 0.0, 0.2, 1.0, 2.0])
def test_equal_scores_still_leave_room_for_doubt(score):
    found = mean_interval([score] * 32)
    assert found.low <= score <= found.high
    assert 0.1 < found.high - found.low < 0.25


def test_one_task_gives_no_interval():
    assert mean_interval([0.5]) == Interval(0.5, None, None)


def test_the_t_quantile_matches_scipy():
    degrees = [*range(1, 40), 1000]
    assert [t_quantile(n) for n in degrees] == pytest.approx(list(stats.t.ppf(0.975, degrees)), rel=2e-4)


def test_summarising_imports_no_numerical_library():
    code = (
        "import sys, grpoctl.reporting.plots, grpoctl.reporting.statistics as s; s.mean_interval([0.1, 3]);"
        "s.summarise([]); print({'numpy', 'scipy', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
