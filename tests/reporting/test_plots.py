import math

import pytest

from grpoctl import Task
from grpoctl.core.episode import Episode
from grpoctl.reporting import drawing, plots, result_plots

PNG = b"\x89PNG\r\n\x1a\n"
NAME = "_$x^$ 日本\x1b"  # Broken as mathtext, hidden by a legend's underscore rule, and outside the font.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def figure_of(monkeypatch):
    """Call a plot function and give its figure instead of the bytes."""
    monkeypatch.setattr(drawing, "png", lambda figure: figure)
    return lambda plot, *args: plot(*args)


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_names_stay_plain_text():
    assert plots.reward_curve(NAME, {"reward": [(1, 0.5)]}).startswith(PNG)
    assert plots.training_panels(NAME, {f"reward/{NAME}": [(1, 0.5)]}).startswith(PNG)
    assert result_plots.comparison(NAME, NAME * 50, NAME, {"a": 0.0}, {"a": 0.0}).startswith(PNG)
    assert result_plots.overview(NAME, played(0, 1)).startswith(PNG)


@pytest.mark.parametrize("plot", [plots.reward_curve, plots.training_panels])
def test_a_run_without_metrics_still_gives_the_same_picture_each_time(plot):
    assert plot("run1", {}) == plot("run1", {"reward": [], "loss": [(1, math.nan)]})


def test_the_curve_shows_training_validation_and_test(figure_of):
    metrics = {
        "reward": [(2, 0.4), (1, 0.2)],
        "val/reward": [(0, 0.1), (2, 0.5)],
        "val/ci_low": [(0, 0.0), (2, 0.3)],
        "val/ci_high": [(0, 0.3), (2, 0.7)],
        "test/reward": [(2, 0.6)],
    }
    figure = figure_of(plots.reward_curve, "run1", metrics)
    (axes,) = figure.axes
    band, test = axes.collections
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[1, 0.2], [2, 0.4]], [[0, 0.1], [2, 0.5]]]
    assert set(map(tuple, band.get_paths()[0].vertices)) == {(0, 0), (0, 0.3), (2, 0.3), (2, 0.7)}
    assert test.get_offsets().tolist() == [[2, 0.6]]
    assert legend(figure) == ["training", "validation (95% interval)", "test"]


def test_a_single_validation_keeps_its_interval(figure_of):
    metrics = {"val/reward": [(0, 0.1)], "val/ci_low": [(0, 0.0)], "val/ci_high": [(0, 0.3)]}
    (bar,) = figure_of(plots.reward_curve, "run1", metrics).axes[0].collections
    assert bar.get_segments()[0].tolist() == [[0, 0], [0, 0.3]]


def test_only_metrics_that_exist_get_a_panel(figure_of):
    series = [(step, step % 2) for step in range(100)]
    metrics = dict.fromkeys(["reward", "reward/name", "reward/age", "loss", "entropy"], series) | {"kl": []}
    figure = figure_of(plots.training_panels, "run1", metrics)
    assert [axes.get_title("right") for axes in figure.axes] == ["Reward parts", "Loss", "Entropy"]
    assert legend(figure) == ["part: age", "part: name"]


@pytest.mark.parametrize("tasks", [8, 1000])
def test_a_comparison_draws_every_shared_task(figure_of, tasks):
    a = {str(task): float(task % 4 == 0) for task in range(tasks)}
    left, right = figure_of(result_plots.comparison, "a", "b", "reward", a, dict.fromkeys([*a, "extra"], 1.0)).axes
    heights = [[bar.get_height() for bar in bars if bar.get_height()] for bars in left.containers]
    assert heights == [[tasks * 3 / 4, tasks / 4], [tasks]]
    assert len(right.collections[0].get_segments()) == tasks
    assert right.get_title("right") == f"Each task: {tasks * 3 // 4} up, 0 down, {tasks // 4} same"


def played(*rewards, scenario=True):
    return [
        Episode(
            Task(str(place), scenario=[NAME, "odd"][place % 2] if scenario else None),
            reward=reward,
            success=reward == 1,
            parts={"tests": reward / 2, "calls": 7},
            graded=True,
        )
        for place, reward in enumerate(rewards)
    ]


def widths(axes):
    return [[bar.get_width() for bar in bars] for bars in axes.containers]


def test_a_comparison_shows_success_scenarios_and_episodes_on_the_shared_tasks(figure_of):
    sides = played(0, 0, 1, 0), played(1, 0.5, 1, 0.5, 0)
    means = [{episode.task.id: episode.reward for episode in side} for side in sides]
    *_, rates, scenarios, episodes = figure_of(result_plots.comparison, "a", "b", "reward", *means, sides).axes
    assert [label.get_text() for label in rates.get_yticklabels()] == ["success rate", "tests"]
    assert widths(rates) == [[0.25, 0.125], [0.5, 0.375]]
    assert widths(scenarios) == [[0.5, 0], [1, 0.5]]
    assert episodes.collections[1].get_offsets().tolist() == [[1, 1], [2, 0.5], [3, 1], [4, 0.5]]


def test_an_overview_counts_every_episode_and_draws_only_some_of_many(figure_of):
    spread, _, episodes = figure_of(result_plots.overview, "run1", played(*[0, 0, 1] * 1000, scenario=False)).axes
    assert [bar.get_height() for bar in spread.containers[0] if bar.get_height()] == [2000, 1000]
    assert len(episodes.collections[0].get_offsets()) <= 500
    assert episodes.lines[0].get_ydata() == pytest.approx(1 / 3, abs=0.01)
