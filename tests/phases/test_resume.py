import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import grpoctl
from grpoctl.registry import files

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"
SMALL = ["--num-generations", 3, "--groups-per-step", 2, "--learning-rate", 0.01, "--beta", 0.1]
SCHEDULED = [*SMALL, "--set", "train.lr_scheduler_type=cosine", "--set", "eval.eval_steps=4"]
SCHEDULED += ["--set", "checkpoint.save_steps=2"]


def record(cli, run="run1"):
    episodes = "step, split, task_id, sample, reward, outcome, messages"
    places = "step, split, group_index, task_id"
    return {
        "episodes": cli.json("sql", f"SELECT {episodes} FROM episodes WHERE run = '{run}' ORDER BY 1, 2, 3, 4"),
        "order": cli.json(
            "sql",
            f"SELECT DISTINCT {places} FROM episode_records WHERE run = '{run}' ORDER BY 1, 2, 3",
        ),
        "metrics": cli.json("sql", f"SELECT step, name FROM metrics WHERE run = '{run}' ORDER BY 1, 2"),
        "rates": cli.json(
            "sql", f"SELECT value FROM metrics WHERE run = '{run}' AND name = 'learning_rate' ORDER BY step"
        ),
    }


def adapter(home, step, run="run1"):
    return load_file(home / f"runs/{run}/checkpoints/step-{step}/adapter_model.safetensors")


def assert_same_adapter(a, b):
    assert max(float(weight.abs().max()) for name, weight in a.items() if "lora_B" in name) > 1e-3
    torch.testing.assert_close(a, b, atol=1e-5, rtol=0)


def test_kills_full_disks_and_resumes_give_the_unbroken_runs():
    done = subprocess.run([sys.executable, SOAK, "--kills", "15", "--fills", "5", "--seed", "1"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    report = json.loads(done.stdout)
    for command in ("collect", "train", "eval", "lag", "mix"):
        assert (report[command]["kills"], report[command]["full_disks"]) == (3, 1) and report[command]["equal_runs"]


def interrupt_at(step):
    def watch(event):
        if event.stage == "Training" and event.done == step and event.metrics:
            raise KeyboardInterrupt

    return watch


@pytest.fixture
def settings(two_turns):
    return {
        "model.name": two_turns[1],
        "env.name": two_turns[3],
        "rollout.num_generations": 3,
        "train": {"steps": 4, "groups_per_step": 2, "learning_rate": 0.01},
        "checkpoint": {"save_steps": 2, "save_total_limit": None},
    }


def test_a_stop_at_the_end_of_an_epoch_goes_on_into_the_next(cli, home, settings):
    settings |= {"rollout.seeds": "0:4"}
    grpoctl.train(settings)
    with pytest.raises(KeyboardInterrupt):
        grpoctl.train(settings, on_progress=interrupt_at(3))
    cli("resume", "run2")
    assert record(cli, "run2") == record(cli)
    order = [row["task_id"] for row in record(cli)["order"] if row["split"] == "train"]
    assert sorted(order[:4]) == sorted(order[4:]) == [f"seed-{n}" for n in range(4)]
    assert order[:4] != order[4:]


def test_extending_a_run_equals_the_longer_run(cli, home, settings):
    grpoctl.train(settings)
    grpoctl.train(settings | {"train.steps": 2})
    assert cli.json("resume", "run2", "--steps", 4)["steps"] == 4
    assert_same_adapter(adapter(home, 4), adapter(home, 4, "run2"))
    assert "can only be more" in cli("resume", "run2", "--steps", 3, status=2).stderr


def test_extending_a_killed_run_keeps_the_rates_of_its_past(cli, home, settings):
    with pytest.raises(KeyboardInterrupt):
        grpoctl.train(settings | {"train.lr_scheduler_type": "linear"}, on_progress=interrupt_at(3))
    cli("resume", "run1", "--steps", 5)
    assert [row["value"] for row in record(cli)["rates"]] == pytest.approx([0.01, 0.0075, 0.005, 0.004, 0.002])
    assert cli.json("sql", "SELECT max(value) AS gap FROM metrics WHERE name = 'sampler_gap'")[0]["gap"] < 1e-4


@pytest.mark.parametrize("file", ["checkpoints/step-4/adapter_model.safetensors", "states/step-4.safetensors"])
def test_a_damaged_save_is_named_and_made_again_from_the_one_before(cli, home, settings, file):
    grpoctl.train(settings)
    whole = adapter(home, 4)
    whole = {name: weight.clone() for name, weight in whole.items()}
    os.truncate(home / "runs/run1" / file, 100)
    Path("resets").write_text("")
    if file.startswith("checkpoints"):
        assert "run1@4 is damaged" in cli("eval", "run1@4", status=2).stderr
    assert "of step 4 is damaged. Going on from step 2" in cli("resume", "run1").stderr
    assert_same_adapter(whole, adapter(home, 4))
    assert Path("resets").read_text() == ""


def test_a_full_disk_is_a_clean_failure_that_resumes(cli, home, two_turns, monkeypatch):
    arguments = ["train", "--steps", 3, *SCHEDULED, *two_turns]
    cli(*arguments)

    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(files, "_sync", full)
        message = cli(*arguments, status=1).stderr
    assert "No space left" in message and "grpoctl resume run2" in message and "Traceback" not in message
    assert not list(home.rglob("*.partial"))
    cli("resume", "run2")
    assert_same_adapter(adapter(home, 3), adapter(home, 3, "run2"))


@pytest.mark.parametrize(("file", "named"), [("letters.jsonl", "the data file"), ("letters.py", "the reward score")])
def test_changed_inputs_refuse_a_resume(cli, letters, file, named):
    cli("train", "--steps", 1, *letters)
    before = Path(file).read_text()
    Path(file).write_text(before + "\n")
    assert f"{named} changed" in cli("resume", "run1", "--steps", 2, status=2).stderr
    assert cli.json("show", "run1")["settings"]["train"]["steps"] == 1
    Path(file).write_text(before)
    assert cli.json("resume", "run1", "--steps", 2)["steps"] == 2


def test_a_moved_home_resumes_from_another_folder(cli, home, two_turns, monkeypatch):
    cli("train", "--steps", 1, *SMALL, *two_turns)
    cli("train", "--steps", 1, "--adapter", "run1")
    monkeypatch.setenv("GRPOCTL_HOME", str(moved := shutil.move(home, home.with_name("moved"))))
    monkeypatch.chdir(moved)
    assert Path(cli.json("resume", "run2", "--steps", 2)["adapter"]).is_relative_to(moved)


SLOW = """
    import os, time
    def policy(messages):
        if "Task 2" in messages[0]["content"] and not os.path.exists("go"):
            open("waiting", "w").close()
            time.sleep(600)
        return "abc"
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_live_run_refuses_a_second_resume_and_a_stopped_one_shows_as_interrupted(cli, write, two_turns, how):
    write("slow.py", SLOW)
    command = ["collect", *two_turns[2:], "--policy", "slow.py:policy", "--seeds", "0:4", "--max-concurrency", "1"]
    start = "import signal; signal.signal(2, signal.default_int_handler); from grpoctl.cli import main; main()"
    with subprocess.Popen([sys.executable, "-c", start, *command], stderr=subprocess.PIPE, text=True) as process:
        try:
            while not Path("waiting").exists():
                assert process.poll() is None
                time.sleep(0.05)
            assert cli.json("runs")[0]["status"] == "running"
            assert "running in another process" in cli("resume", "run1", status=2).stderr
        finally:
            process.send_signal(how)
        message = process.stderr.read()
    if how != signal.SIGKILL:
        assert process.returncode == 130
        assert "episode is stored" in message and "grpoctl resume run1" in message
        assert "Traceback" not in message
    assert cli.json("sql", "SELECT status, (SELECT count(*) FROM episodes) n FROM runs") == [
        {"status": "interrupted", "n": 16}
    ]
    Path("go").touch()
    assert cli.json("resume", "run1")["episodes"] == 32


def test_a_resumed_run_stores_the_advantages_of_an_unbroken_one(cli, settings):
    settings |= {"grpo.scale_rewards": "none"}
    grpoctl.train(settings)
    with pytest.raises(KeyboardInterrupt):
        grpoctl.train(settings, on_progress=interrupt_at(3))
    grpoctl.resume("run2")
    centred = "reward - avg(reward) OVER (PARTITION BY step, task_id) AS centred"
    query = "SELECT advantage, {} FROM episodes WHERE run = '{}' AND split = 'train' ORDER BY step, task_id, sample"
    unbroken, resumed = (cli.json("sql", query.format(centred, run)) for run in ("run1", "run2"))
    assert resumed == unbroken and any(row["advantage"] for row in resumed)
    assert [row["advantage"] for row in resumed] == pytest.approx([row["centred"] for row in resumed])
