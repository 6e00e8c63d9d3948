"""No score is not a good score: it is counted beside every figure, and never makes a policy look better."""

import csv
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stored_runs import episode, live_run, store_run

import grpoctl
from grpoctl.core.figures import number
from grpoctl.registry.checkpoints import best_checkpoint
from grpoctl.registry.runs import get_run
from grpoctl.reporting.differences import paired
from grpoctl.reporting.statistics import paired_means, pass_chances


@pytest.fixture
def collect(cli, write):
    """A policy that is right on the first `wins` of 30 tasks, under a reward that gives None when it is wrong."""
    write("rows.jsonl", "".join(json.dumps({"prompt": str(n)}) + "\n" for n in range(30)))
    write("r.py", "def right(completion):\n    if completion == 'yes':\n        return 1.0")

    def collect(name, wins, *options):
        write(f"{name}.py", f"def play(messages): return 'yes' if int(messages[0]['content']) < {wins} else 'no'")
        task = ["--data", "rows.jsonl", "--reward", "r.py:right", "--num-generations", 1]
        return cli("collect", *task, "--policy", f"{name}.py:play", "--name", name, *options)

    return collect


def test_unscored_episodes_stand_beside_every_figure(cli, collect, monkeypatch):
    ran = collect("a", 10)
    assert ran.stderr.count("is unscored") == 1
    assert {"unscored)", "33%"} <= set(cli("runs").stdout.split())
    for printed in (ran.stdout, cli("show", "a").stdout):
        assert "20 unscored" in printed
        assert "of scored, 33% of all" in printed
    shown = cli.json("show", "a")
    assert (shown["unscored"], shown["result"]["unscored"], shown["metrics"]["unscored"]) == (20, 20, [[0, 20]])
    assert [finding["name"] for finding in shown["findings"]] == ["unscored episodes"]
    monkeypatch.setattr("grpoctl.reporting.result_plots.overview", lambda *_: b"a plot")
    cli("report", "a", "--out", "a.html", "--summary-out", "a.csv", "--no-tokens")
    assert '"success_rate_all": 0.333' in Path("a.html").read_text()
    assert [row["unscored"] for row in csv.DictReader(Path("a.csv").read_text().splitlines())] == ["20"]


def test_a_function_that_is_silent_on_some_replies_of_a_group_is_named(cli, write):
    write("rows.jsonl", '{"prompt": "Go."}')
    write("r.py", "def right(completions): return [1, None]\ndef tidy(completion): return 1")
    task = ["--data", "rows.jsonl", "--reward", "r.py:right", "--reward", "r.py:tidy"]
    assert (
        "right returned None for only some" in cli("collect", *task, "--policy", "noop", "--num-generations", 2).stderr
    )


@pytest.mark.parametrize("metric", ["reward", "success", "pass@1", "right"])
def test_compare_counts_unscored_episodes_as_failures(cli, collect, metric):
    collect("a", 24), collect("b", 6)
    result = cli.json("compare", "a", "b", "--metric", metric)
    assert (result["verdict"], result["tasks"], result["delta"]) == ("worse", 30, pytest.approx(-0.6))
    assert (result["a"]["unscored"], result["b"]["unscored"]) == (6, 24)
    assert result["pass_at_k"] == [{"k": 1, "tasks": 30, "a": 0.8, "b": 0.2}]


def test_the_report_does_not_call_a_policy_better_for_going_unscored(cli):
    for name, wrong in {"a": 0.0, "b": None}.items():
        store_run(name, [episode(task, reward, sample=n) for task in range(9) for n, reward in enumerate([1.0, wrong])])
    cli("report", "a", "b", "--summary-out", "both.json")
    (compared,) = json.loads(Path("both.json").read_text())["comparisons"]
    assert (compared["delta"], compared["verdict"]) == (0, "unclear")
    assert "9 unscored episodes count as failures" in " ".join(compared["caveats"])


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(-9, 9), st.booleans()), min_size=1))
def test_losing_scores_never_raises_a_policy_in_a_comparison(rows):
    whole = [episode(task, reward) for task, reward, _ in rows]
    silenced = [replace(e, reward=None) if lost else e for e, (*_, lost) in zip(whole, rows, strict=True)]
    assert paired(*paired_means(whole, silenced, "reward")).gained == 0


def test_an_unscored_episode_is_a_failed_try():
    assert pass_chances([episode(0, 1.0, success=True), *[episode(0, None)] * 3], 2) == {"task0": 0.5}


@pytest.mark.parametrize(
    ("rewards", "unscored", "best"),
    [([1, 1, 1], [5, 1, 9], 1), ([0.5, 0.6, 1], [0, 0, 5], 1), ([-1, -1, -1], [5, 1, 9], 1), ([1, 1, 1], [0, 0, 0], 2)],
)
def test_the_best_checkpoint_is_not_the_one_with_the_most_unscored(home, monkeypatch, rewards, unscored, best):
    series = {"val/reward": rewards, "val/unscored": unscored, "val/scored": [10 - count for count in unscored]}
    monkeypatch.setattr(
        "grpoctl.registry.checkpoints.stored_files", lambda *_: [SimpleNamespace(step=n) for n in (1, 2)]
    )
    with live_run("t", kind="train", metrics={name: dict(enumerate(values)) for name, values in series.items()}) as at:
        assert best_checkpoint(at, get_run(at, "t")).step == best


def test_a_result_that_an_earlier_release_stored_gets_its_count(home):
    figures = {"episodes": 30, "scored": 10, "errors": 2, "success_rate": 1.0, "success_rate_all": 10 / 12}
    store_run("old", kind="train", result={"ended": "solved", "test": figures})
    shown = grpoctl.show("old")
    assert (shown["unscored"], shown["success_rate_all"]) == (18, pytest.approx(1 / 3))
    assert shown["result"]["ended"] == "finished"


def test_a_percentage_is_none_or_all_only_if_it_is(cli):
    shares = [0, 1 / 5000, 0.006, 0.5, 0.994, 499 / 500, 0.99999, 1]
    assert [number(share, ".0%") for share in shares] == ["0%", "0.02%", "1%", "50%", "99%", "99.8%", "99.999%", "100%"]
    store_run("nearly", result={"mean_reward": 0.998, "success_rate": 499 / 500, "errors": 0})
    assert "99.8%" in cli("runs").stdout
