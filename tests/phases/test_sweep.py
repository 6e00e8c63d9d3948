import itertools
import random
import shutil
import sqlite3
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import grpoctl
from grpoctl.phases.sweeping.halving import ranked, rounds_for
from grpoctl.registry.home import Home
from grpoctl.session.weights import Weights

SMALL = ["--num-generations", 3, "--groups-per-step", 1, "--steps", 2]
LEARNING = ["--steps", 4, "--groups-per-step", 2, "--set", "train.guard=false"]
RATES = ["--try", "train.learning_rate=0.005,0.01,0.02"]


def played(cli, run):
    columns = "step, split, task_id, sample, reward, messages"
    return cli.json("sql", f"SELECT {columns} FROM episodes WHERE run = '{run}' ORDER BY 1, 2, 3, 4")


def weights(home, run, step):
    return load_file(home / f"runs/{run}/checkpoints/step-{step}/adapter_model.safetensors")


def cost(rounds):
    steps = [0, *(each.step for each in rounds)]
    return sum(each.candidates * (b - a) for each, (a, b) in zip(rounds, itertools.pairwise(steps), strict=True))


def test_eight_candidates_are_halved_at_a_quarter_and_at_half_of_the_steps():
    assert rounds_for(8, 12) == [(3, 8), (6, 4), (12, 2)]
    assert rounds_for(2, 5) == [(5, 2)] and rounds_for(5, 1) == [(1, 5)]


@given(st.integers(8, 256), st.integers(4, 10**4))
def test_eight_candidates_or_more_cost_at_most_half_of_all_their_steps(candidates, steps):
    rounds = rounds_for(candidates, steps)
    assert cost(rounds) <= candidates * steps / 2
    assert rounds[0].candidates == candidates and rounds[-1] == (steps, 2)


def test_a_tie_goes_to_the_candidate_that_led_earlier():
    assert ranked([{1: 0.1, 2: 0.3, 3: 0.3, 4: 0.9}, {1: 1.0, 2: 1.0, 3: 1.0, 4: 0.5}]) == [2, 3, 1, 4]


def assert_alike(cli, home, run, other, step):
    assert played(cli, run) == played(cli, other)
    torch.testing.assert_close(weights(home, run, step), weights(home, other, step), atol=1e-4, rtol=0)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_paused_candidate_is_the_run_that_went_straight_through(cli, two_turns, home, lag):
    options = [*two_turns, *SMALL, "--beta", 0.1, "--set", "grpo.beta_final=0", "--set", f"train.lag={lag}"]
    options += ["--set", "train.lr_scheduler_type=linear", "--set", "eval.eval_steps=1"]
    result = cli.json("sweep", *options, *RATES)
    assert (result["steps"], result["steps_in_full"]) == (2 + 2 + 1, 6)
    # Two val tasks at the start and at each of five pauses, three test tasks twice, and three episodes a step.
    assert len(Path("resets").read_text()) == 2 * (1 + 5) + 3 * 2 + 3 * 5
    assert cli.json("sql", "SELECT DISTINCT run FROM episodes WHERE split = 'test'") == [{"run": result["best"]}]
    assert [row["status"] for row in result["runs"]] == ["done", "paused", "paused"]
    row = result["runs"][0 if lag else -1]
    cli("resume", row["run"])
    cli("train", *options, "--learning-rate", row["settings"]["train.learning_rate"], "--name", "straight")
    assert_alike(cli, home, row["run"], "straight", 2)


@pytest.mark.parametrize("higher", [True, False])
def test_the_better_setting_wins_and_the_other_is_named_as_worse(cli, letters, higher):
    options = [*letters, *LEARNING, "--holdout", 0.15, "--set", f"checkpoint.greater_is_better={higher}"]
    result = cli.json("sweep", *options, "--try", "train.learning_rate=1e-9,0.02")
    names = ["sweep1-2", "sweep1-1"] if higher else ["sweep1-1", "sweep1-2"]
    assert {row["run"]: row["verdict"] for row in result["runs"]} == dict(zip(names, ["best", "worse"], strict=True))
    query = """SELECT run, settings.value AS rate, metrics.value AS score, max(step) FROM settings JOIN metrics
        USING (run) WHERE key = 'train.learning_rate' AND name = 'val/reward' GROUP BY run"""
    assert {row["run"]: (row["rate"], row["score"]) for row in cli.json("sql", query)} == {
        row["run"]: (row["settings"]["train.learning_rate"], row["score"]) for row in result["runs"]
    }
    assert cli.json("runs")[0]["mean_reward"] == result["winner"]["test"]["mean_reward"]
    for command in (["export", "sweep1", "--out", "out"], ["compare", "sweep1"], ["rescore", "sweep1"]):
        assert f"Name its winner, {result['best']}." in cli(*command, status=2).stderr


def test_a_sweep_and_its_candidates_are_renamed_and_removed_as_what_they_are(cli, letters, home, real_plots):
    result = cli.json("sweep", *letters, *SMALL, "--steps", 1, "--try", "run.seed=0,1")
    assert "No candidate differs from it beyond noise" in cli("show", "sweep1").stdout
    loser = result["runs"][1]["run"]
    assert f"paused it at step 1. To finish and test it: grpoctl resume {loser}" in cli("show", loser).stdout
    assert "has it as its winner" in cli("rm", result["best"], "--yes", status=2).stderr
    cli("rename", result["best"], "winner")
    cli("rename", "sweep1", "seeds")
    cli("rm", loser, "--yes")
    shutil.rmtree(home / "runs/seeds")
    again = cli.json("resume", "seeds")
    assert again["best"] == "winner" and Path(again["winner"]["adapter"]).exists()
    assert Path(again["plots"][0]).read_bytes().startswith(b"\x89PNG")
    assert "grpoctl rm seeds winner" in cli("rm", "seeds", "--yes", status=2).stderr


def test_the_candidates_of_a_mixture_are_scored_in_the_same_units(cli, letters, write):
    """Only the better one's rewards come to lie so far apart that a source's unit becomes 10."""
    write(
        "letters.py",
        "def score(completion):\n    return 2 + max(0, sum('a' <= c <= 'z' for c in completion) - 5) / 2\n",
    )
    write("more.jsonl", Path("letters.jsonl").read_text().replace("Say", "Spell"))
    options = [*letters, "--data", "more.jsonl", *LEARNING]
    result = cli.json("sweep", *options, "--try", "train.learning_rate=1e-9,0.02")
    assert result["best"] == "sweep1-2" and list(result["runs"][1]["difference"]["by_source"]) == ["letters", "more"]


def test_a_sweep_that_is_stopped_at_any_write_ends_as_the_unbroken_one(cli, two_turns, home, monkeypatch):
    class Killed(BaseException):
        pass

    def transaction(opened):
        nonlocal left
        if (left := left - 1) < 0:  # From here on nothing more is written, as after a kill.
            raise sqlite3.OperationalError if left < -1 else Killed
        return write(opened)

    options = ["sweep", *two_turns, *SMALL, *RATES, "--set", "train.lr_scheduler_type=linear"]
    unbroken, stream, write = cli.json(*options, "--name", "a"), random.Random(0), Home.transaction
    monkeypatch.setattr(Home, "transaction", transaction)
    command, kills = [*options, "--name", "b"], 0
    while left := stream.randint(25, 70):
        try:
            result = cli.json(*command)
            break
        except Killed:
            command, kills = ["resume", "b"], kills + 1
    assert kills > 2
    assert [row | {"run": row["run"].replace("b", "a")} for row in result["runs"]] == unbroken["runs"]
    assert result["winner"]["test"] == unbroken["winner"]["test"]
    for row in unbroken["runs"]:
        assert_alike(cli, home, row["run"], row["run"].replace("a", "b"), row["step"])
    assert cli.json("resume", "b") == result


def test_a_candidate_that_fails_or_stalls_does_not_end_the_sweep(cli, two_turns):
    tried = ["--try", "rollout.temperature=1,1e-6", "--try", 'lora.targets=["q_proj","v_proj"],nothing']
    result = cli.json("sweep", *two_turns, *SMALL, *tried, "--set", "grpo.patience=2", "--set", "lora.r=2")
    assert result["runs"][0]["settings"] == {"rollout.temperature": 1, "lora.targets": ["q_proj", "v_proj"]}
    assert [row["status"] for row in result["runs"]] == ["done", "failed", "failed", "failed"]
    assert "have signal" in result["runs"][1]["error"] and "nothing" in result["runs"][2]["error"]


def test_a_sweep_fails_if_all_its_candidates_do(cli, letters, write):
    write("letters.py", "def score(completion):\n    return 0\n")
    said = cli("sweep", *letters, *SMALL, *RATES, "--set", "grpo.patience=1", status=1).stderr
    assert "No candidate reached step 1" in said and said.rstrip().endswith("grpoctl resume sweep1")


def test_from_python_a_resume_takes_the_objects_again_and_refuses_other_tasks(letters):
    def reward(completion):
        return len(set(completion))

    def stop(event):
        if event.run == "sweep1-1" and event.stage == "Validation" and event.done:
            raise KeyboardInterrupt

    options = {"model": letters[1], "data": "letters.jsonl", "max_new_tokens": 4, "steps": 1, "reward": reward}
    with pytest.raises(KeyboardInterrupt) as stopped:
        grpoctl.sweep(try_={"lora.enabled": [True, False]}, on_progress=stop, **options)
    assert stopped.value.__notes__ == ["To go on from here: grpoctl resume sweep1"]
    rows = Path("letters.jsonl").read_text()
    Path("letters.jsonl").write_text(rows + '{"prompt": "One more."}\n')
    with pytest.raises(grpoctl.UsageError, match="the data file changed"):
        grpoctl.resume("sweep1", reward=reward)
    Path("letters.jsonl").write_text(rows)
    with pytest.raises(grpoctl.UsageError, match="Python object"):
        grpoctl.resume("sweep1")
    assert len(grpoctl.resume("sweep1", reward=reward, max_concurrency=3)["runs"]) == 2
    found = grpoctl.sql("SELECT value FROM settings WHERE key IN ('train.learning_rate', 'rollout.max_concurrency')")
    assert sorted(row["value"] for row in found) == [1e-6, 1e-4, 3, 3]  # Each has its own default rate.


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "two candidates or more"),
        ("--try lora.r=8", "two candidates or more"),
        ("--try lora.r", "is not KEY=A,B"),
        ("--try lora.r=4,,8", "empty value"),
        ("--try learning_rate=1,2", "Did you mean 'train.learning_rate'"),
        ("--try lora.r=4,big", "lora.r cannot be 'big'"),
        ("--try train.learning_rate=1e-4,0.0001", "Two candidates are the same"),
        ("--try lora.r=1,2 --try lora.r=3,4", "given twice"),
        ("--try rollout.num_generations=4,1", "must be 2 or more"),
        ("--try train.steps=2,4", "compared at the same step"),
        ("--try reward.functions=length,repetition", "comparable"),
        ("--try rollout.max_new_tokens=4,8", "comparable"),
        ("--try data.holdout=0.1,0.2", "comparable"),
        ("--try rollout.top_p=0.9,1 --set eval.temperature=1", "Validate greedily"),
        ("--try lora.r=1,2 --holdout 0", "picks by reward on val"),
        ("--try lora.r=1,2 --prompt absent", "absent"),
        ("--try lora.r=1,2 --set train.num_train_epochs=1", "Give --steps"),
        ("--try lora.r=1,2 --name " + "n" * 63, "cannot name a run"),
        (f"--try run.seed={','.join(map(str, range(257)))}", "256 is the limit"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_input_is_refused_before_weights_load_and_leaves_no_run(cli, letters, monkeypatch, options, cause):
    monkeypatch.delattr(Weights, "load")
    assert cause in cli("sweep", *letters, *options.split(), status=2).stderr
    assert cli.json("runs") == []
