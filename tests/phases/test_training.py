import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import grpoctl

QUICK = ["--num-generations", 4, "--groups-per-step", 2]


def series(cli, name, run="run1"):
    return [value for _, value in cli.json("show", run)["metrics"].get(name, [])]


def test_a_users_files_are_learnt_and_shuffled_rewards_are_not(cli, letters, real_plots):
    arguments = ["train", *letters, "--steps", 16, "--learning-rate", 0.02, "--holdout", 0.2]
    real, control = cli.json(*arguments), cli.json(*arguments, "--set", "reward.shuffle=true")
    assert real["difference"]["verdict"] == "better"
    assert real["difference"]["delta"] > 0.3
    assert series(cli, "reward")[-1] > 0.5 > 0.25 > series(cli, "reward", "run2")[-1]
    assert control["start"] == real["start"]
    assert cli.json("compare", "run1")["delta"] == real["difference"]["delta"]
    assert Path(real["plots"][0]).read_bytes().startswith(b"\x89PNG")


def test_a_users_multi_turn_environment_trains(cli, two_turns):
    cli("train", *two_turns, "--steps", 10, "--learning-rate", 0.02)
    rewards = series(cli, "reward")
    assert rewards[-1] > rewards[0] + 0.25
    assert max(series(cli, "sampler_gap")) < 1e-4
    roles = [message["role"] for message in cli.json("show", "run1")["episodes"][0]["messages"]]
    assert roles[:4] == ["user", "assistant", "user", "assistant"]


def test_the_contracts_metrics_are_recorded_once_a_step(cli, letters):
    cli("train", *letters, *QUICK, "--steps", 2, "--beta", 0.1)
    names = ["reward", "loss", "kl", "entropy", "grad_norm", "learning_rate", "groups_with_signal", "step_seconds"]
    for name in names:
        assert cli.json("sql", f"SELECT step FROM metrics WHERE name = '{name}'") == [{"step": 1}, {"step": 2}]
    mean = cli.json("sql", "SELECT avg(reward) AS mean FROM episodes WHERE step = 2 AND split = 'train'")[0]["mean"]
    assert series(cli, "reward")[1] == pytest.approx(mean)
    assert cli.json("sql", "SELECT min(step) AS first FROM metrics WHERE name = 'val/reward'") == [{"first": 0}]


def test_held_out_tasks_are_never_trained_on_and_eval_keeps_to_them(cli, letters):
    result = cli.json(
        "train", *letters, "--num-generations", 2, "--groups-per-step", 30, "--set", "train.num_train_epochs=1"
    )
    assert result["steps"] == 2
    splits = cli.json("sql", "SELECT count(DISTINCT split) AS n FROM episodes GROUP BY task_id")
    assert splits == [{"n": 1}] * 60
    trained = len(cli.json("sql", "SELECT DISTINCT task_id FROM episodes WHERE split = 'train'"))
    again = cli.json("eval", "run1")
    assert (again["tasks"], again["mean_reward"]) == (result["test"]["tasks"], result["test"]["mean_reward"])
    assert again["seen_in_training"] == 0
    assert cli.json("eval", "run1", "--data", "letters.jsonl")["seen_in_training"] == trained


def test_holdout_0_evaluates_nothing(cli, letters):
    assert "test" not in cli.json("train", *letters, *QUICK, "--steps", 1, "--holdout", 0)
    assert cli.json("sql", "SELECT DISTINCT split FROM episodes") == [{"split": "train"}]


def test_a_task_drawn_twice_in_a_step_makes_two_groups(cli, letters):
    cli("train", *letters, "--steps", 1, "--seeds", "0", "--num-generations", 3, "--groups-per-step", 2)
    rows = cli.json("sql", "SELECT group_index g, sample s FROM episode_records WHERE split = 'train' ORDER BY 2")
    assert [(row["g"], row["s"]) for row in rows] == [(0, 0), (0, 1), (0, 2), (1, 3), (1, 4), (1, 5)]


def test_groups_that_always_tie_fail_with_the_cure(cli, letters, write):
    write("letters.py", "def score(completion):\n    return 0.2\n")
    message = cli("train", *letters, *QUICK, "--set", "grpo.patience=3", status=1).stderr
    assert "0 of 6 groups have signal" in message and "partial credit" in message
    assert cli.json("runs")[0]["status"] == "failed"
    assert series(cli, "grad_norm") == [0, 0, 0]


def test_groups_that_tie_at_the_top_end_the_run_as_solved(cli, letters, write):
    write("letters.py", "def score(completion):\n    return 1.0\n")
    result = cli.json("train", *letters, *QUICK)
    assert (result["ended"], result["steps"]) == ("solved", 5)


def test_a_test_split_too_small_for_a_verdict_is_named(cli, letters):
    said = [
        cli("train", *letters, *QUICK, "--steps", 1, "--holdout", 0.3, "--set", f"eval.test_tasks={count}").stderr
        for count in (5, 6)
    ]
    assert "A verdict takes 6 test tasks or more, and this run has 5." in said[0]
    assert "A verdict takes" not in said[1]


def test_refill_replaces_tied_groups_and_leaves_the_reported_reward_alone(cli, letters, write):
    write(
        "letters.py",
        """
        def score(prompts, completion_ids, **_):
            return [ids[0] * (int(p[4:-1]) % 2) for p, ids in zip(prompts, completion_ids)]
        """,
    )
    arguments = ["train", *letters, "--num-generations", 3, "--groups-per-step", 6, "--steps", 1, "--holdout", 0]
    cli(*arguments)
    cli(*arguments, "--set", "grpo.refill_rounds=12")
    assert series(cli, "groups_with_signal")[0] < 6 == series(cli, "groups_with_signal", "run2")[0]
    assert series(cli, "reward") == series(cli, "reward", "run2")


def kept(home, kind="checkpoints"):
    return sorted(int(path.name.split(".")[0][5:]) for path in (home / "runs/run1" / kind).iterdir())


@pytest.fixture
def scripted_validation(letters, write, monkeypatch):
    from grpoctl.phases.training import checkpoints

    scores, real = {0: 0.0, 1: 0.2, 2: 0.9, 3: 0.4, 4: 0.3}, checkpoints.evaluate

    def evaluate(run_log, rollouts, tasks, step, *rest):
        return real(run_log, rollouts, tasks, step, *rest) | {"mean_reward": scores.get(step, 0.25)}

    monkeypatch.setattr(checkpoints, "evaluate", evaluate)
    return ["train", *letters, *QUICK, "--set", "eval.eval_steps=1"]


def test_retention_keeps_the_best_the_latest_and_what_another_run_started_from(cli, home, scripted_validation):
    result = cli.json(*scripted_validation, "--steps", 4, "--set", "checkpoint.save_total_limit=1")
    assert (kept(home), kept(home, "states"), result["checkpoint"]) == ([2, 4], [4], 2)
    assert cli.json("sql", "SELECT DISTINCT step FROM episodes WHERE split = 'test'") == [{"step": 0}, {"step": 2}]
    cli("train", "--adapter", "run1@last", "--steps", 1)
    cli("resume", "run1", "--steps", 6)
    assert kept(home) == [2, 4, 6]


def test_the_best_can_be_the_lowest(cli, scripted_validation):
    assert (
        cli.json(*scripted_validation, "--steps", 3, "--set", "checkpoint.greater_is_better=false")["checkpoint"] == 1
    )


def test_the_best_can_be_chosen_by_a_part(cli, scripted_validation):
    result = cli.json(*scripted_validation, "--steps", 3, "--set", "checkpoint.metric_for_best_model=score")
    scores = series(cli, "val/reward/score")[1:]
    assert result["checkpoint"] == max(range(3), key=lambda i: (scores[i], i)) + 1 != 2
    assert "'score'" in cli(*scripted_validation, "--set", "checkpoint.metric_for_best_model=scroe", status=2).stderr


def test_gc_frees_old_checkpoints_and_strays_and_a_dry_run_frees_nothing(cli, home, scripted_validation):
    cli(*scripted_validation, "--steps", 4, "--set", "checkpoint.save_total_limit=null")
    stray, own, cached = (home / name for name in ("runs/run1/.x.1.partial", "runs/run1/notes.txt", "cache/x"))
    cached.parent.mkdir(exist_ok=True)
    for file in (stray, own, cached):
        file.write_text("x")
    dry = cli.json("gc", "--dry-run")
    assert kept(home) == [1, 2, 3, 4] and stray.exists()
    assert cli.json("gc")["bytes"] == dry["bytes"] > 0
    assert (kept(home), kept(home, "states"), stray.exists(), own.exists(), cached.exists()) == (
        [2, 4],
        [4],
        False,
        True,
        True,
    )
    cli("gc", "--cache")
    assert not cached.exists()
    assert cli.json("resume", "run1", "--steps", 5)["checkpoint"] == 2


def test_from_run_takes_its_first_updates_from_stored_training_episodes(cli, letters):
    cli("collect", *letters, "--num-generations", 4, "--seeds", "0:6")
    cli("train", "--from-run", "run1", "--groups-per-step", 2, "--steps", 4, "--learning-rate", 0.02)
    reused = "SELECT DISTINCT b.step FROM episodes a JOIN episodes b USING (task_id, sample, messages)"
    steps = cli.json("sql", f"{reused} WHERE a.run = 'run1' AND b.run = 'run2' AND b.split = 'train' ORDER BY 1")
    assert steps[:2] == [{"step": 1}, {"step": 2}] and {"step": 4} not in steps
    assert series(cli, "clipped", "run2")[0] == 0 < series(cli, "clipped", "run2")[1]
    assert cli.json(
        "sql", "SELECT max(n) n FROM (SELECT count(DISTINCT split) n FROM episodes WHERE run = 'run2' GROUP BY task_id)"
    ) == [{"n": 1}]
    assert cli.json("runs")[1]["parent"] == "run1"


def test_from_run_refuses_another_policys_episodes_unless_told(cli, letters):
    cli("collect", *letters, *QUICK[:2], "--seeds", "0:6")
    cli("train", *letters, *QUICK, "--steps", 1)
    arguments = ["train", "--from-run", "run1", "--adapter", "run2", "--steps", 1]
    assert "--allow-off-policy" in cli(*arguments, status=2).stderr
    assert cli.json(*arguments, "--allow-off-policy")["run"] == "run3"
    assert "another way" in cli("train", "--from-run", "run1", "--reward", "length", status=2).stderr


def test_repeated_passes_report_their_spread(cli, letters):
    result = cli.json("eval", *letters, "--temperature", 1, "--set", "eval.passes=3", "--seeds", "0:12")
    rows = cli.json("sql", "SELECT avg(reward) AS mean FROM episodes GROUP BY sample ORDER BY sample")
    means = [row["mean"] for row in rows]
    assert result["pass_means"] == pytest.approx(means)
    assert result["pass_spread"] == pytest.approx(statistics.stdev(means))
    assert result["pass_spread"] > 0.001


def test_training_works_where_optional_libraries_raise_on_import(home, letters):
    for library in ("wandb", "tensorboard", "kubernetes", "bitsandbytes"):
        Path("broken", library).mkdir(parents=True)
        Path("broken", library, "__init__.py").write_text("raise RuntimeError('a broken install')")
    command = [sys.executable, "-m", "grpoctl", "train", *map(str, [*letters, *QUICK]), "--steps", "1", "--json"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONPATH": "broken"})
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout)["steps"] == 1 == len(grpoctl.runs())
