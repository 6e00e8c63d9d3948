"""`--curriculum history` in whole runs."""

import logging
from pathlib import Path

import pytest
from phases.test_lag import series
from phases.test_resume import adapter, assert_same_adapter, interrupt_at, record

import grpoctl
from grpoctl.phases.training import steering

TASKS = """
    import os
    from grpoctl import Env, Message, Step, Task

    class Tasks(Env):
        '''Every fifth task has signal, until the file `learnt` exists. The others always get `rest`.'''

        def __init__(self, rest=0):
            self.rest = rest

        def tasks(self, split):
            return [Task(f"{split}{n}", {"answer": os.path.exists("edited")}, seed=n) for n in range(30)]

        def reset(self, task):
            self.task = task
            if os.path.exists("down") and task.seed % 10 == 0:
                raise OSError("it is down")
            return [Message("user", task.id)]

        def step(self, reply):
            won = self.rest if self.task.seed % 5 else os.path.exists("learnt") or sum(map(ord, reply.content)) % 2
            return Step(reward=float(won), done=True, success=bool(won))

        def expert(self):
            return "a"
"""


@pytest.fixture
def playing(tiny_model, write):
    sizes = {"num_generations": 4, "max_new_tokens": 2, "retries": 0}
    return {"model.name": tiny_model, "env.name": write("tasks.py", TASKS) + ":Tasks", "rollout": sizes}


@pytest.fixture
def training(playing):
    train = {"steps": 6, "learning_rate": 0.01}
    return playing | {"curriculum.kind": "history", "data.holdout": 0, "train": train, "checkpoint.save_steps": 2}


def drawn(run):
    query = f"SELECT task_id FROM episodes WHERE run = '{run}' AND split = 'train' AND sample % 4 = 0"
    return [int(row["task_id"].removeprefix("train")) for row in grpoctl.sql(query)]


def test_it_draws_what_had_signal_in_collects_of_this_policy_and_says_why_not_in_others(
    playing, training, write, caplog
):
    grpoctl.collect(playing, name="hotter", temperature=2, seeds="0:1")
    grpoctl.collect(playing, name="scripted", policy="expert", seeds="0:1")
    grpoctl.collect(playing, name="held-out", split="val", seeds="0:1")
    grpoctl.collect(playing | {"env.args.rest": 1}, name="kinder", seeds="0:1")
    edited = write("edited", "")
    grpoctl.collect(playing, name="edited", seeds="0:1")
    Path(edited).unlink()
    grpoctl.collect(playing, name="alike")
    with caplog.at_level(logging.INFO, "grpoctl"):
        grpoctl.train(training, name="steered")
    for said in (
        "uses alike: ",
        "not use hotter: temperature is 2.0 against 1.0",
        "not use scripted: the script `expert` played it",
        "not use held-out: it has no group",
        "not use kinder: env.args is",
        "not use edited: the columns of 1 task(s) differ",
    ):
        assert said in caplog.text
    assert grpoctl.show("steered")["provenance"]["history_from"] == ["alike"]
    tasks = drawn("steered")
    assert len(tasks) == 24 and 15 <= sum(task % 5 == 0 for task in tasks) < 24
    assert series("coverage", "steered")[6] == len(set(tasks)) / 30

    grpoctl.train(training | {"curriculum.kind": "none", "train.groups_per_step": 1}, name="plain")
    assert set(drawn("plain")) <= set(tasks)
    assert series("uniform/groups", "steered") == series("groups", "plain")


@pytest.mark.parametrize("more", [{"train.lag": 1, "grpo.refill_rounds": 1}, {"train.from_run": "few"}])
def test_a_resume_is_exact_whatever_became_of_the_collects(cli, home, playing, training, write, monkeypatch, more):
    down = write("down", "")
    grpoctl.collect(playing, name="gappy", seeds="0:20")
    Path(down).unlink()
    grpoctl.collect(playing, name="few", seeds="0:6")
    grpoctl.train(training | more, name="whole")
    with pytest.raises(KeyboardInterrupt):
        grpoctl.train(training | more, name="broken", on_progress=interrupt_at(5))
    grpoctl.resume("gappy")
    grpoctl.collect(playing, name="later")
    grpoctl.gc()

    copy = home / "runs/broken/history.json"
    kept = copy.read_text()
    copy.write_text("[]")
    assert "is damaged" in cli("resume", "broken", status=2).output
    copy.write_text(kept)

    read, rewards = [], steering.group_rewards
    monkeypatch.setattr(steering, "group_rewards", lambda *place: read.append(place[2]) or rewards(*place))
    grpoctl.resume("broken")
    assert record(cli, "broken") == record(cli, "whole") and read == [1, 2, 3, 4, 5]
    assert_same_adapter(adapter(home, 6, "whole"), adapter(home, 6, "broken"))


@pytest.mark.parametrize("rest", [0, 1])
def test_only_uniform_draws_end_a_run(playing, training, write, rest):
    """The tasks that had signal are now always solved, which says nothing of the others."""
    grpoctl.collect(playing | {"env.args.rest": rest})
    write("learnt", "")
    training |= {"env.args.rest": rest, "train.steps": 20, "curriculum.uniform_share": 0.01, "grpo.patience": 3}
    if rest:
        assert grpoctl.train(training)["ended"] == "solved"
    else:
        with pytest.raises(grpoctl.RunError, match="0 of 20 groups have signal"):
            grpoctl.train(training)
    assert list(series("uniform/groups", "run2").values()) == [0, 0, 4, 4, 4]
