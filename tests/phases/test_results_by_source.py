"""What is said of each source of a mixture, and of a policy on tasks that it never trained on."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
from scipy import stats
from stored_runs import episode, store_run

import grpoctl

REWARDS = """
    def lower(completion):
        return sum("a" <= c <= "z" for c in completion) / 8

    def other(completion):
        return 1 - lower(completion)
"""
MIX = """
    run.report_to = ["tensorboard"]

    [[mix]]
    name = "lower"
    data = "lower.jsonl"
    reward = "rewards.py:lower"

    [[mix]]
    name = "other"
    weight = 0
    data = "other.jsonl"
    reward = "rewards.py:other"
    rollout.system = "Shout."
    judge.rubric = "A private rubric."
"""
TRAINING = ["--steps", 6, "--learning-rate", 0.03, "--max-new-tokens", 4, "--holdout", 0.2]
TRAINING += ["--set", "train.guard=false"]


@pytest.fixture
def files(write):
    """Two sources of which one pays for just what the other does not."""
    for name, rows in {"lower": 60, "other": 20}.items():
        write(f"{name}.jsonl", "".join(json.dumps({"prompt": f"Say {name} {n}."}) + "\n" for n in range(rows)))
    write("rewards.py", REWARDS)
    write("mix.toml", MIX)


def rewards(run, step, where="1"):
    rows = f"SELECT reward FROM episodes WHERE run = '{run}' AND split = 'test' AND step = {step} AND {where}"
    return [row["reward"] for row in grpoctl.sql(rows)]


def mean(values):
    return sum(values) / len(values)


def test_a_loss_on_a_source_that_is_only_watched_is_named_everywhere(cli, home, files, tiny_model):
    said = cli("train", "--model", tiny_model, "--config", "mix.toml", *TRAINING).stdout
    assert "Verdict: better overall, but worse on other" in said and "Source other, weight 0" in said
    result = cli.json("show", "run1")["result"]
    change, step = result["difference"], result["checkpoint"]
    for name, own in change["by_source"].items():
        before, after = (mean(rewards("run1", at, f"source = '{name}'")) for at in (0, step))
        assert own["delta"] == pytest.approx(after - before)
    assert change["delta"] == pytest.approx(change["by_source"]["lower"]["delta"])
    assert [Path(plot).stem for plot in result["plots"]][2:] == ["reward-lower", "training-lower", "reward-other"]
    assert b"source/other/test/reward" in next(home.glob("runs/run1/tensorboard/*")).read_bytes()
    assert "(worse on" in cli("runs").stdout and cli.json("runs")[0]["worse_sources"] == ["other"]
    shown = cli("show", "run1", "--source", "other").stdout
    assert "Validation reward by source" in shown and "val task other/" in shown and "Say lower" not in shown
    assert "Did you mean 'other'" in cli("show", "run1", "--source", "othr", status=2).stderr

    compared = cli.json("compare", "run1")
    for name, own in change["by_source"].items():
        assert {key: compared["by_source"][name][key] for key in own} == pytest.approx(own)
    assert compared["worse_sources"] == ["other"] and compared["b"]["mean_reward"] == result["test"]["mean_reward"]
    assert cli.json("rescore", "run1")["difference"] == change
    replayed = cli.json("compare", "run1", "run1@last", "run1@0", "--num-generations", 1)["comparisons"][1]
    assert [source["verdict"] for source in replayed["by_source"].values()] == ["worse", "better"]

    assert (
        "did worse than its start on the held-out test of the source other"
        in cli("export", "run1", "--out", "out").stderr
    )
    card = Path("out/README.md").read_text()
    assert "on the source `other`, these weights tested worse" in card.partition("\n# ")[2].splitlines()[2]
    assert "### `lower`" in card and "`mix.other.rollout.system`" in card and "mixture `lower+other`" in card
    published = card + Path("out/grpoctl.json").read_text()
    assert str(Path.cwd() / "other.jsonl") not in published and "private rubric" not in published

    cli("report", "run1", "--summary-out", "summary.csv", "--episodes-out", "episodes.csv")
    summary, played = (
        list(csv.DictReader(Path(f"{name}.csv").read_text().splitlines(True))) for name in ("summary", "episodes")
    )
    ends = [(row["source"], row["verdict"], row["worse_sources"]) for row in summary if row["step"] != "0"]
    assert ends == [("", "better", "other"), ("lower", "better", ""), ("other", "worse", "")]
    assert all(row["mean_tokens"] for row in summary) and {row["source"] for row in played} == {"lower", "other"}


def test_compare_plays_the_start_and_the_result_elsewhere_once(cli, files, tiny_model):
    cli("train", "--model", tiny_model, "--data", "lower.jsonl", "--reward", "rewards.py:lower", *TRAINING)
    elsewhere = ["--data", "other.jsonl", "--reward", "rewards.py:other"]
    result = cli.json("compare", "run1", *elsewhere)
    assert [result[side]["label"] for side in "ab"] == ["run1@0", "run1"]
    assert (result["tasks"], result["verdict"]) == (20, "worse")
    assert result["mean_b"] == pytest.approx(cli.json("eval", "run1", *elsewhere)["mean_reward"])
    runs = cli.json("runs")
    assert grpoctl.compare("run1", data="other.jsonl", reward="rewards.py:other") == result and cli.json("runs") == runs
    for refused, why in {
        ("run2", *elsewhere): "is no training run's result",
        ("run1", "run9", "--env", "extract"): "Unknown run",
        ("run1", "--set", "model.adapter=run1"): "would play on every side",
    }.items():
        assert why in cli("compare", *refused, status=2).stderr
    assert cli.json("runs") == runs
    mixed = grpoctl.compare("run1", config="mix.toml", max_new_tokens=4, seeds=range(12))
    assert mixed["worse_sources"] == ["other"]
    assert grpoctl.compare("run1", data=["One.", "Two."], reward=lambda completion: 1.0)["delta"] == 0


def mixture(name, played, kind="eval", settings=None, **keywords):
    """`played` has each source's episodes."""
    episodes = [replace(e, task=e.task.of_source(source)) for source, own in played.items() for e in own]
    sources = {f"mix.{source}.env.name": source for source in played}
    settings = {"env.name": "mix", **sources, **(settings or {})}
    store_run(name, [replace(e, group=n) for n, e in enumerate(episodes)], kind, settings=settings, **keywords)


def passing(count, of=10, **fields):
    return [episode(task, float(task < count), **fields) for task in range(of)]


def test_mixtures_are_paired_by_source_and_a_plain_run_with_its_like(cli):
    mixture("a", {"maths": passing(0), "code": passing(10, parts={"style": 1.0}), "gone": passing(3)})
    mixture("b", {"maths": passing(9), "code": passing(3, parts={"style": 0.5})}, settings={"mix.maths.weight": 3})
    result = cli.json("compare", "a", "b")
    assert result["delta"] == pytest.approx(0.75 * 0.9 - 0.25 * 0.7) and result["unshared_tasks"] == 10
    assert result["by_source"]["maths"]["p_value"] == pytest.approx(2 * stats.binomtest(9, 9).pvalue)
    assert result["b"]["mean_reward"] - result["a"]["mean_reward"] == pytest.approx(result["delta"])
    said = cli("compare", "a", "b").stdout
    assert "Verdict: better overall, but worse on code" in said and "sources are left out altogether: gone." in said
    by_style = cli("compare", "a", "b", "--metric", "style", "--json")
    assert "Source maths: Left out" in by_style.stderr and json.loads(by_style.stdout)["delta"] == -0.5
    store_run("plain", passing(5), "eval", settings={"env.name": "code"})
    assert cli.json("compare", "plain", "b")["delta"] == pytest.approx(-0.2)
    assert cli.json("compare", "a", "plain")["delta"] == pytest.approx(-0.5)
    store_run("unrelated", passing(5), "eval", settings={"env.name": "chess"})
    assert "share no scored task" in cli("compare", "unrelated", "b", status=2).stderr
    mixture("c", {"maths": passing(0), "code": passing(0)}, settings={"mix.code.rollout.max_new_tokens": 9})
    assert "in code, max_new_tokens is 256 against 9" in cli("compare", "a", "c", status=2).stderr
    (reported,) = cli.json("report", "a", "c", "--summary-out", "summary.json")["comparisons"]
    assert [own["verdict"] for own in reported["by_source"].values()] == [None, None] and not reported["worse_sources"]


def test_an_unscored_episode_counts_with_the_lowest_score_of_its_own_source(cli):
    mixture("a", {"small": passing(2, 2), "large": [episode(0, -100.0)]})
    mixture("b", {"small": [episode(0, 1.0), episode(1, None)], "large": [episode(0, -100.0)]})
    assert cli.json("compare", "a", "b")["by_source"]["small"]["delta"] == -0.5


def test_a_healthy_source_hides_no_fault_of_another(cli):
    steps, ties = range(1, 7), {"reward": 0.0, "outcome": "max_tokens"}
    played = {
        "fine": [episode(task, task % 2, step=step) for step in steps for task in range(300)],
        "stuck": [episode(task, step=step, **ties) for step in steps for task in range(4)],
        "watched": passing(1, split="val", step=6),
    }
    metrics = {"groups": [40] * 6, "groups_with_signal": [30] * 6}
    metrics |= {"source/fine/groups": [36] * 6, "source/fine/groups_with_signal": [30] * 6}
    metrics |= {"source/stuck/groups": [4] * 6, "source/stuck/groups_with_signal": [0] * 6}
    for name, (start, end) in {"reward": (0.9, 0.1), "ci_low": (0.7, 0.0), "ci_high": (1.0, 0.3)}.items():
        metrics[f"source/watched/val/{name}"] = {0: start, 6: end}
    mixture("run", played, "train", {"mix.watched.weight": 0, "mix.stuck.rollout.max_new_tokens": 9}, metrics=metrics)
    found = {(finding["name"], finding["source"]): finding for finding in cli.json("show", "run")["findings"]}
    assert list(found) == [("source falling", "watched"), ("no signal", "stuck"), ("cut-off episodes", "stuck")]
    assert found["no signal", "stuck"]["evidence"].startswith("Source stuck: 0 of 8 groups")
    assert "mix.stuck.rollout.max_new_tokens (now 9)" in found["cut-off episodes", "stuck"]["cure"]
    cure = found["no signal", "stuck"]["cure"]
    assert "Raise rollout.temperature (now 1) or mix.stuck.rollout.num_generations" in cure
