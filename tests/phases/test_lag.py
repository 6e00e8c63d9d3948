"""`train.lag = 1`: which weights play each step, and that no stop changes it."""

import json
import threading
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from phases.test_resume import adapter, assert_same_adapter, interrupt_at, record
from phases.test_servers import serve  # noqa: F401
from rollout.rig import rows_of, sampled_logprobs, stock_logprobs
from transformers import AutoModelForCausalLM

import grpoctl
from grpoctl.core.errors import UsageError
from grpoctl.core.layers import build
from grpoctl.learning.learner import Learner
from grpoctl.phases.training import step_ahead
from grpoctl.phases.training.step_ahead import await_free_cores
from grpoctl.phases.training.trainability import check_grpo
from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home

LONG = 30  # Seconds after which a test that would hang fails instead.
LEVELS = """
    import os
    from grpoctl import Env, Message, Step, Task

    class Levels(Env):
        def tasks(self, split):
            return [Task(f"{split}{n}", seed=n, difficulty=n % 2) for n in range(12)]

        def reset(self, task):
            self.task = task
            if os.path.exists("down") and task.seed % int(open("down").read()) == 0:
                raise OSError("it is down")
            return [Message("user", task.id)]

        def step(self, reply):
            return Step(reward=0 if self.task.difficulty else sum(map(ord, reply.content)) % 7, done=True)

        def expert(self):
            return "abc"
"""


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    """As on a GPU, the update does not wait for the sampler, so that their passes really meet."""
    monkeypatch.setattr(step_ahead, "await_free_cores", lambda _: None)


@pytest.fixture
def settings(two_turns):
    return {
        "model.name": two_turns[1],
        "env.name": two_turns[3],
        "rollout.num_generations": 3,
        "train": {"lag": 1, "groups_per_step": 2, "learning_rate": 0.01},
        "train.steps": 4,
        "checkpoint": {"save_steps": 2, "save_total_limit": None},
    }


@pytest.fixture
def levels(settings, write):
    """Tasks of which half always tie, so that refills and the adaptive curriculum both act."""
    sizes = {"rollout.max_new_tokens": 4, "rollout.retries": 0, "eval.val_tasks": 2, "eval.test_tasks": 2}
    drawing = {"grpo.refill_rounds": 1, "curriculum.kind": "adaptive"}
    return settings | sizes | drawing | {"env.name": write("levels.py", LEVELS) + ":Levels"}


def series(name, run="run1"):
    return dict(grpoctl.show(run)["metrics"].get(name, []))


def steps_played():
    return [row["step"] for row in grpoctl.sql("SELECT DISTINCT step FROM episodes WHERE split = 'train' ORDER BY 1")]


def players(home, model, split, saved):
    """For each step, the checkpoints under which stock PEFT gives its episodes' sampled log-probs."""
    models = {0: AutoModelForCausalLM.from_pretrained(model)}
    for step in saved:
        base = AutoModelForCausalLM.from_pretrained(model)
        models[step] = PeftModel.from_pretrained(base, home / f"runs/run1/checkpoints/step-{step}")
    with open_home() as opened, torch.no_grad():
        episodes, found = EpisodeStore(opened, "run1").read(split=split), {}
        for step in {episode.step for episode in episodes}:
            own = [episode for episode in episodes if episode.step == step][::2]
            gaps = {at: stock_logprobs(one, rows_of(own)) - sampled_logprobs(own) for at, one in models.items()}
            found[step] = [at for at, gap in gaps.items() if gap.abs().max() < 1e-4]
    return found


def after_playing(step, act):
    """An `on_progress` that acts when a group of `step` has ended, which is while the step before it trains."""
    recorded = [0]

    def watch(event):
        recorded.extend([event.done] if event.stage == "Training" else [])
        if event.stage == "Playing" and event.done and recorded[-1] == step - 2 and steps_played()[-1] == step:
            act()

    return watch


def stop():
    raise KeyboardInterrupt


@pytest.mark.parametrize("served", [False, True], ids=["local", "server"])
def test_a_step_is_played_by_the_weights_two_before_and_held_out_tasks_by_its_own(home, settings, serve, served):  # noqa: F811
    sampler = {"sampler.servers": [serve().url]} if served else {}
    grpoctl.train(settings | sampler | {"grpo.beta": 0.1, "eval.eval_steps": 1, "eval.temperature": 1.0})
    model, saved = settings["model.name"], range(1, 5)
    assert players(home, model, "train", saved) == {1: [0], 2: [0], 3: [1], 4: [2]}
    assert players(home, model, "val", saved) == {step: [step] for step in range(5)}
    assert all(found == [step] for step, found in players(home, model, "test", saved).items())
    assert [*series("sampler_gap")] == ([1, 2, 3, 4] if served else [1, 2])
    assert max(series("sampler_gap").values()) < 1e-4
    assert list(series("lag_gap")) == [2, 3, 4] and min(series("lag_gap").values()) > 1e-3


def test_the_next_step_is_played_while_an_update_is_under_way(settings, monkeypatch):
    began, played, update, met = threading.Event(), threading.Event(), Learner.update, []

    def meet(own, other):
        own.set()
        met.append(other.wait(LONG))

    monkeypatch.setattr(step_ahead, "await_free_cores", await_free_cores)
    monkeypatch.setattr(Learner, "update", lambda *given: meet(began, played) or update(*given))
    grpoctl.train(settings | {"train.steps": 2}, on_progress=after_playing(2, lambda: meet(played, began)))
    assert met == [True] * 4 and steps_played() == [1, 2]


@pytest.mark.parametrize(("ends_after", "glances"), [(9, 3), (2, 2)])
def test_on_a_cpu_the_update_begins_when_sampling_pauses_or_ends(monkeypatch, ends_after, glances):
    used, waits = [0.0], []

    def wait(seconds):
        waits.append(seconds)
        used[0] += seconds * torch.get_num_threads() * (len(waits) < 3)
        return len(waits) == ends_after

    monkeypatch.setattr(step_ahead, "time", SimpleNamespace(process_time=lambda: used[0]))
    await_free_cores(SimpleNamespace(wait=wait))
    assert len(waits) == glances


def test_ctrl_c_while_playing_ends_the_update_too(settings, monkeypatch):
    backward, calls = Learner.backward, []

    def endless(*given):
        while len(calls) < 5000:
            calls.append(backward(*given))

    monkeypatch.setattr(Learner, "backward", endless)
    with pytest.raises(KeyboardInterrupt):
        grpoctl.train(settings, on_progress=after_playing(2, stop))
    assert len(calls) < 5000 and not series("loss") and not series("reward")


def test_a_failed_update_fails_the_run(settings, monkeypatch):
    monkeypatch.setattr(Learner, "backward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        grpoctl.train(settings)
    assert not series("loss")


def test_stops_and_extensions_give_the_unbroken_run_with_refills_a_curriculum_and_a_teacher(cli, home, levels):
    levels |= {"train.steps": 6, "teacher.policy": "expert", "teacher.steps": 2}
    grpoctl.train(levels)
    with pytest.raises(KeyboardInterrupt):
        grpoctl.train(levels, on_progress=interrupt_at(4))
    grpoctl.resume("run2")
    grpoctl.train(levels | {"train.steps": 3, "eval.eval_steps": 0})
    grpoctl.resume("run3", steps=6)
    trained = [row for row in record(cli)["episodes"] if row["split"] == "train"]
    for run in ("run2", "run3"):
        assert [row for row in record(cli, run)["episodes"] if row["split"] == "train"] == trained
        assert_same_adapter(adapter(home, 6), adapter(home, 6, run))
        for name in filter(lambda name: name.endswith("/share"), grpoctl.show("run1")["metrics"]):
            assert series(name, run) == series(name) and series(name)[2] != series(name)[1]
    assert len(trained) > 6 * 2 * 3


def test_a_failure_ahead_saves_the_step_that_trains_and_a_resume_plays_with_the_older_weights(home, levels, write):
    levels |= {"checkpoint.save_steps": 1}
    grpoctl.train(levels)

    def fail_from_step_3(event):
        if event.stage == "Training" and event.done == 1:
            write("down", "1")

    with pytest.raises(grpoctl.RunError, match="it is down"):
        grpoctl.train(levels, on_progress=fail_from_step_3)
    assert list(series("loss", "run2")) == list(series("reward", "run2")) == [1, 2]
    (home.parent / "down").unlink()
    grpoctl.resume("run2")
    assert_same_adapter(adapter(home, 4), adapter(home, 4, "run2"))


def test_errors_stay_once_the_next_step_was_drawn_from_them(home, levels, write):
    write("down", "3")
    levels |= {"train.groups_per_step": 5}
    with pytest.raises(KeyboardInterrupt):
        grpoctl.train(levels, on_progress=after_playing(2, stop))
    query = "SELECT task_id, sample, outcome FROM episodes WHERE step = 1 ORDER BY 1, 2"
    before = grpoctl.sql(query)
    (home.parent / "down").unlink()
    grpoctl.resume("run1")
    assert grpoctl.sql(query) == before and "error" in {row["outcome"] for row in before}


@pytest.fixture
def prompts(write, tiny_model):
    data = write("prompts.jsonl", "".join(json.dumps({"prompt": f"Say {n}."}) + "\n" for n in range(8)))
    options = ["--model", tiny_model, "--data", data, "--max-new-tokens", 3, "--num-generations", 2, "--holdout", 0]
    return [*options, "--groups-per-step", 2, "--set", "train.lag=1", "--reward", "reward.py:score"]


def test_a_run_that_ends_early_has_played_no_step_that_it_did_not_train(cli, write, prompts):
    write("reward.py", "def score(completion):\n    return 1\n")
    result = cli.json("train", *prompts, "--steps", 9, "--set", "grpo.patience=2")
    assert (result["ended"], result["steps"], steps_played()) == ("solved", 2, [1, 2])


def test_a_success_that_the_next_step_withdraws_is_not_recorded_for_this_one(cli, write, prompts):
    write("reward.py", "calls = []\ndef score(completion):\n    calls.append(0)\n    return 1 + (len(calls) > 8)\n")
    cli("train", *prompts, "--steps", 3)
    assert series("reward") == {1: 1, 2: 1, 3: 2} and not series("success")


def test_a_success_that_validation_withdraws_is_not_recorded_for_the_step_played_ahead(cli, write, prompts):
    write("reward.py", "calls = []\ndef score(completion):\n    calls.append(0)\n    return 1 + (len(calls) == 10)\n")
    write("val.jsonl", '{"prompt": "Held out."}\n')
    cli("train", *prompts, "--steps", 2, "--eval-data", "val.jsonl", "--set", "eval.eval_steps=1")
    assert (series("val/reward"), series("reward"), series("success")) == ({0: 1, 1: 2, 2: 1}, {1: 1, 2: 1}, {})


def test_fresh_steps_after_stored_ones_lag_too(home, settings):
    grpoctl.collect(settings | {"rollout.max_tasks": 4}, name="stored")
    grpoctl.train(settings | {"train.from_run": "stored", "checkpoint.save_steps": 1}, name="run1")
    assert players(home, settings["model.name"], "train", [1, 2, 3]) == {1: [0], 2: [0], 3: [1], 4: [2]}
    assert list(series("lag_gap")) == [3, 4]


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"train.sharding": "fsdp2"}, "FSDP2"),
        ({"model.loader": "unsloth"}, "Unsloth"),
        ({"model.device": "cuda", "sampler.kind": "vllm"}, "sleeps"),
    ],
)
def test_what_cannot_overlap_is_refused_by_name(given, named):
    check_grpo(build(given))
    with pytest.raises(UsageError, match=f"train.lag.*{named}"):
        check_grpo(build(given | {"train.lag": 1}))
