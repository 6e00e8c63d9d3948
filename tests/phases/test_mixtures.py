import json
from collections import Counter
from pathlib import Path

import httpx
import pytest
import torch
from phases.test_resume import adapter, assert_same_adapter, interrupt_at, record

import grpoctl
from grpoctl import Env, Message, RunError, Step, UsageError
from grpoctl.core.episode import Episode
from grpoctl.core.task import Task
from grpoctl.registry.checkpoints import validation_scores
from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home
from grpoctl.registry.metrics import record_metrics
from grpoctl.registry.runs import get_run
from grpoctl.rollout.samplers.tree_sampler import TreeSampler

SMALL = {"train": {"groups_per_step": 3, "learning_rate": 0.01}, "eval": {"val_tasks": 2, "test_tasks": 3}}
CONFIG = """
    [[mix]]
    name = "turns"
    weight = 3
    env = "my_env.py:Letters"

    [[mix]]
    data = "letters.jsonl"
    reward = "letters.py:score"
    rollout = { max_new_tokens = 6, num_generations = 4, system = "Write." }

    [[mix]]
    name = "watched"
    weight = 0
    data = "watched.jsonl"
    reward = "letters.py:score@100"
    rollout.max_new_tokens = 2
"""


@pytest.fixture
def mixture(write, letters, two_turns, tiny_model):
    """Keywords for a run on two turns, on letters at a third of its weight, and on a file that is only evaluated."""
    write("watched.jsonl", "".join(json.dumps({"prompt": f"Hum {n}."}) + "\n" for n in range(10)))
    return {"model": tiny_model, "config": write("mix.toml", CONFIG), "num_generations": 3}


def rows(query):
    return [tuple(row.values()) for row in grpoctl.sql(query)]


def metrics(step, run="run1"):
    return dict(rows(f"SELECT name, value FROM metrics WHERE (run, step) = ('{run}', {step})"))


def test_each_source_trains_with_its_own_settings_and_share_and_all_in_one_batch(mixture, home, monkeypatch):
    advance, together = TreeSampler.advance, []
    submit, waiting = TreeSampler.submit, set()
    monkeypatch.setattr(TreeSampler, "submit", lambda self, request: waiting.add(request) or submit(self, request))

    def watched(self):
        together.append({request.max_new_tokens for request in waiting})
        waiting.difference_update(done := list(advance(self)))
        return done

    monkeypatch.setattr(TreeSampler, "advance", watched)
    result = grpoctl.train(SMALL, steps=4, **mixture)
    assert {4, 6} in together

    groups = "SELECT min(source), count(*), count(DISTINCT source) FROM episodes WHERE split = 'train'"
    assert Counter(rows(f"{groups} GROUP BY step, task_id")) == {("turns", 3, 1): 9, ("letters", 4, 1): 3}
    shapes = "SELECT DISTINCT source, messages ->> '$[0].role', json_array_length(messages) FROM episodes ORDER BY 1"
    assert rows(shapes) == [("letters", "system", 3), ("turns", "user", 5), ("watched", "user", 2)]
    assert rows("SELECT DISTINCT count(DISTINCT split) FROM episodes GROUP BY task_id") == [(1,)]
    assert rows("SELECT DISTINCT split FROM episodes WHERE source = 'watched' ORDER BY 1") == [("test",), ("val",)]

    for split, step, prefix in (("val", 4, "val/"), ("train", 2, "")):
        means = dict(
            rows(f"SELECT source, avg(reward) FROM episodes WHERE (split, step) = ('{split}', {step}) GROUP BY 1")
        )
        assert {name: metrics(step)[f"source/{name}/{prefix}reward"] for name in means} == pytest.approx(means)
        assert metrics(step)[f"{prefix}reward"] == pytest.approx(0.75 * means["turns"] + 0.25 * means["letters"])
    assert {name: own["tasks"] for name, own in result["test"]["by_source"].items()} == dict.fromkeys(
        ("turns", "letters", "watched"), 3
    )
    assert grpoctl.runs()[0]["env"] == "turns+letters+watched"

    again = grpoctl.evaluate("run1", config="mix.toml")
    assert {name: own["mean_reward"] for name, own in again["by_source"].items() if name != "watched"} == {
        name: result["test"]["by_source"][name]["mean_reward"] for name in ("turns", "letters")
    }
    alone = grpoctl.evaluate("run1", config="", data=Path("watched.jsonl"))
    assert "by_source" not in alone and alone["mean_tokens"] <= 2
    picked = grpoctl.evaluate("run1", config="", task_ids="turns/seed-20007")
    assert (list(picked["by_source"]), picked["tasks"]) == (["turns"], 1)


def test_a_mixture_that_trains_on_one_source_gives_the_plain_runs_episodes_and_adapter(cli, home, two_turns, letters):
    options = [*two_turns[:2], "--steps", 2, "--num-generations", 3, "--groups-per-step", 2, "--learning-rate", 0.01]
    cli("train", *options, "--env", two_turns[3])
    cli("train", *options, "--env", f"{two_turns[3]}@2")
    assert record(cli, "run2") == record(cli, "run1")
    cli("train", *options, "--env", two_turns[3], "--data", "letters.jsonl@0", "--reward", "letters.py:score")
    query = "SELECT step, split, sample, messages, reward, advantage FROM episodes WHERE {} ORDER BY 1, 2, task_id, 3"
    assert rows(query.format("source = 'Letters'")) == rows(query.format("run = 'run1'"))
    for run in ("run2", "run3"):
        torch.testing.assert_close(adapter(home, 2, run), adapter(home, 2), atol=0, rtol=0)


def test_a_stopped_mixture_with_a_lag_and_refills_ends_as_the_unbroken_one(cli, home, mixture):
    settings = SMALL | {"train.lag": 1, "grpo.refill_rounds": 1, "checkpoint.save_steps": 2}
    grpoctl.train(settings, steps=4, **mixture)
    with pytest.raises(KeyboardInterrupt):
        grpoctl.train(settings, steps=4, on_progress=interrupt_at(3), **mixture)
    original = Path("watched.jsonl").read_text()
    Path("watched.jsonl").write_text(original + '{"prompt": "New."}\n')
    with pytest.raises(UsageError, match=r"the data file \(source watched\) changed"):
        grpoctl.resume("run2")
    Path("watched.jsonl").write_text(original)
    grpoctl.resume("run2", max_concurrency=5)
    assert record(cli, "run2") == record(cli, "run1")
    assert_same_adapter(adapter(home, 4, "run2"), adapter(home, 4))
    assert grpoctl.show("run2")["settings"]["mix"]["turns"]["rollout"]["max_concurrency"] == 5


class Steady(Env):
    def reset(self, task):
        assert task.id == f"seed-{task.seed}"
        return [Message("user", "Hi")]

    def step(self, reply):
        return Step(reward=sum(map(str.islower, reply.content)), done=True)


class Flaky(Steady):
    def step(self, reply):
        if not Path("mended").exists():
            raise ConnectionError("the server is down")
        return super().step(reply)


def test_a_source_that_keeps_failing_stops_the_run_by_name_and_can_be_resumed(home, tiny_model):
    settings = {"train.groups_per_step": 4, "rollout.retries": 0}
    sources = [(Steady, 3), (Flaky, 1)]
    with pytest.raises(RunError, match=r"Source Flaky: None of 2 episodes could be scored: .*server is down"):
        grpoctl.train(settings, env=sources, model=tiny_model, steps=6, holdout=0, num_generations=2, max_new_tokens=3)
    assert rows("SELECT max(step) FROM metrics WHERE name = 'loss'") == [(3,)]
    Path("mended").touch()
    assert grpoctl.resume("run1", env=sources)["steps"] == 6
    assert rows("SELECT DISTINCT step FROM episodes WHERE outcome = 'error' ORDER BY 1") == [(1,), (2,), (3,)]


def test_an_empty_source_is_refused_by_name_and_no_source_tests_what_another_trains_on(cli, letters, write):
    options = ["train", *letters, "--steps", 1, "--num-generations", 2]
    assert "Source empty:" in cli(*options, "--data", write("empty.jsonl", ""), status=2).stderr
    assert (
        "Source few: It has the weight 0 and no test tasks"
        in cli(*options, "--data", write("few.jsonl", '{"prompt": "Say 1."}\n') + "@0", "--holdout", 0, status=2).stderr
    )
    assert grpoctl.runs() == []
    prompts = [json.loads(line)["prompt"] for line in Path("letters.jsonl").read_text().splitlines()]
    write("copy.jsonl", "".join(json.dumps({"prompt": text, "answer": "so another id"}) + "\n" for text in prompts))
    assert "Source copy: Leaving out" in cli(*options, "--data", "copy.jsonl@0").stderr
    query = "SELECT DISTINCT messages ->> '$[0].content' FROM episodes WHERE (source, split) = ('{}', 'test')"
    assert set() < set(rows(query.format("copy"))) <= set(rows(query.format("letters")))


def test_the_best_checkpoint_is_by_the_weighted_mean_with_marks_out_of_100_scaled(home):
    grpoctl.collect(env=[(Steady, 1), (Flaky, 0), ("extract", 3)], policy="noop", seeds="0:1", num_generations=1)
    means = {"Steady": [90, 20], "Flaky": [9, 0], "extract": [0.1, 0.5]}
    with open_home() as opened:
        for name, values in means.items():
            for step, value in enumerate(values, 1):
                record_metrics(opened, "run1", step, {f"source/{name}/val/reward": value})
                EpisodeStore(opened, "run1").add(
                    Episode(Task("t").of_source(name), step, "val", reward=value, graded=True)
                )
        scores = validation_scores(opened, get_run(opened, "run1"))
    assert {step: score for step, (score, _) in scores.items()} == pytest.approx({1: 0.3, 2: 0.425})


def test_a_curriculum_and_a_teacher_are_each_sources_own(home, tiny_model):
    graded = [{"prompt": f"Say {n}.", "difficulty": n % 2} for n in range(20)]
    entries = [
        {"env": Steady, "teacher": lambda messages: "abc"},
        {"name": "levels", "data": graded, "reward": lambda completion: len(completion), "curriculum": "unlock"},
    ]
    options = {"model": tiny_model, "holdout": 0, "num_generations": 2, "max_new_tokens": 3, "groups_per_step": 2}
    grpoctl.train(mix=entries, steps=2, **options)
    assert rows("SELECT DISTINCT source FROM episodes WHERE teacher") == [("Steady",)]
    assert [metrics(step)["source/levels/level/1/share"] for step in (1, 2)] == [0, 0.5]
    assert metrics(1)["source/Steady/teacher/reward"] == 3
    assert grpoctl.resume("run1", mix=entries, steps=3)["steps"] == 3
    with pytest.raises(UsageError, match="history steers a run of one source"):
        grpoctl.train(env=[Steady, Flaky], curriculum="history", **options)


def test_a_mixture_distils(home, mixture, tiny_models):
    grpoctl.train(SMALL, steps=1, distill_from=tiny_models(hidden_size=16), **mixture)
    assert metrics(1)["distill/kl"] != 0 and metrics(1)["updates"] == 1


def test_a_mixed_collect_is_rescored_by_source_and_warm_starts(cli, mixture, write):
    collected = grpoctl.collect({"rollout.max_tasks": 2}, **mixture)
    assert {name: own["episodes"] for name, own in collected["by_source"].items()} == {"turns": 6, "letters": 8}

    assert "--set mix.turns.reward.functions=" in cli("rescore", "run1", "--reward", "exact", status=2).stderr
    doubled = cli.json("rescore", "run1", "--set", "mix.letters.reward.functions=letters.py:score@2")["by_source"]
    before = {name: own["mean_reward"] for name, own in collected["by_source"].items()}
    assert [own["mean_reward"] for own in doubled.values()] == pytest.approx([before["turns"], 2 * before["letters"]])

    assert "sft --from-run run1" in cli("train", "--from-run", "run1", status=2).stderr
    warm = grpoctl.sft({"eval": SMALL["eval"]}, from_run="run1", steps=1, name="warm")
    assert list(warm["test"]["by_source"]) == ["turns", "letters", "watched"] and warm["examples"] >= 2


def test_check_audits_each_source(cli, mixture, write):
    write("letters.py", "def score(completion):\n    return 1\n")
    options = ["check", "--model", mixture["model"], "--config", "mix.toml", "--tasks", 1]
    result = cli.json(*options, status=1)
    assert {name: own["passed"] for name, own in result["by_source"].items()}["turns"]
    assert result["problems"][0].startswith("Source letters: noop succeeded")
    assert "Source watched: A prompt" in cli(*options, status=1).stdout


def test_a_source_may_be_an_agent_or_have_tools_and_loses_only_its_own_successes(home):
    def agent(task, llm):
        asked = {"model": llm.model, "messages": [{"role": "user", "content": task["prompt"]}]}
        httpx.post(f"{llm.base_url}/chat/completions", json=asked, headers={"Authorization": f"Bearer {llm.api_key}"})
        return task["worth"]

    def double(number: int) -> int:
        """Double a number.

        Args:
            number: The number.
        """
        return 2 * number

    entries = [
        {"name": "agent", "agent": agent, "data": [{"prompt": "Go.", "worth": 3}]},
        {"name": "tools", "tool": double, "data": ["Hi."], "reward": lambda completion: 1},
        {"name": "marks", "data": ["Hi."], "reward": lambda completion: 7},
    ]
    found = grpoctl.evaluate(mix=entries, policy="noop")["by_source"]
    assert [(own["mean_reward"], own["success_rate"]) for own in found.values()] == [(3, None), (1, 1), (7, None)]
    assert rows("SELECT source FROM episodes WHERE messages LIKE '%Double a number%'") == [("tools",)]
