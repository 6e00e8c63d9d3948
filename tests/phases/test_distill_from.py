"""`--distill-from`, as a user meets it."""

import json
import shutil
from pathlib import Path

import pytest
from phases.test_resume import adapter, assert_same_adapter, interrupt_at, record
from phases.test_servers import serve  # noqa: F401
from phases.test_teacher import password  # noqa: F401
from tiny import tokenizer

import grpoctl
from grpoctl.models import policy
from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home

QUICK = ["--steps", 2, "--groups-per-step", 2, "--num-generations", 2, "--learning-rate", 0.01, "--holdout", 0]


@pytest.fixture
def other(tiny_models):
    return tiny_models("qwen3", hidden_size=32)


@pytest.fixture
def loads(monkeypatch):
    """The bases whose weights have been read."""
    names, load = [], policy.load_weights
    monkeypatch.setattr(policy, "load_weights", lambda base, *rest: names.append(base.name) or load(base, *rest))
    return names


def series(run, name):
    return [value for _, value in grpoctl.show(run)["metrics"][name]]


def test_an_adapter_on_the_same_base_teaches_with_one_episode_of_each_task(cli, letters, loads):
    options = [
        "train",
        *letters,
        "--holdout",
        0.25,
        "--steps",
        10,
        "--learning-rate",
        0.01,
        "--set",
        "eval.val_tasks=1",
    ]
    cli(*options, "--lora-rank", 8, "--groups-per-step", 2, "--name", "tutor")
    loads.clear()
    alone = ["--num-generations", 1, "--groups-per-step", 24, "--set", "grpo.patience=2"]
    done = cli(*options, "--distill-from", "tutor", *alone, "--name", "pupil", "--json")
    result = json.loads(done.stdout)
    assert len(loads) == 2  # To train, and to test what ships.
    assert (result["ended"], result["difference"]["verdict"]) == ("finished", "better")
    assert "learnt nothing" not in done.output and "distill KL" in done.output
    assert "no signal" not in [found["name"] for found in grpoctl.show("pupil")["findings"]]
    cli("export", "pupil", "--out", "out")
    card = Path("out/README.md").read_text()
    assert "distilled from `tutor@" in card and "GRPO" not in card
    cli("eval", "pupil", "--name", "later")
    assert grpoctl.show("later")["settings"]["distill"]["source"] is None


def test_ties_do_not_stall_a_mixture_and_the_diagnosis_says_what_taught(cli, password, other):  # noqa: F811
    done = cli(*password, "--distill-from", other, "--set", "distill.weight=0.5", "--steps", 7, "--holdout", 0)
    assert "learnt nothing" not in done.output and series("run1", "updates") == [1] * 7
    [found] = [one for one in grpoctl.show("run1")["findings"] if one["name"] == "no signal"]
    assert "Only distillation teaches" in found["evidence"]


def test_no_reward_is_needed(cli, letters, other, real_plots):
    prompts = [word for word in letters if word not in ("--reward", "letters.py:score")]
    assert (
        "no reward of its own"
        in cli("train", *prompts, "--distill-from", other, "--set", "distill.weight=0.5", status=2).output
    )
    done = cli("train", *prompts, "--distill-from", other, "--num-generations", 1, "--steps", 2)
    assert "nothing is validated or tested" in done.output and "unscored" not in done.output
    assert series("run1", "updates") == [1, 1] and series("run1", "groups_dropped") == [0, 0]
    assert not [one for one in grpoctl.show("run1")["findings"] if one["name"] != "cut-off episodes"]
    for command in (["show", "run1"], ["runs"], ["report", "run1"], ["export", "run1", "--out", "out"]):
        cli(*command)
    assert cli.json("eval", "run1", "--reward", "letters.py:score")["seen_in_training"] == 0


@pytest.mark.parametrize("lag", [0, 1])
def test_a_resume_is_exact_and_gc_keeps_the_source(cli, home, two_turns, lag):
    keeping = ["--set", "checkpoint.save_steps=1", "--set", "checkpoint.save_total_limit=9"]
    cli("train", *two_turns, *QUICK, "--steps", 3, *keeping, "--lora-rank", 4, "--name", "tutor")
    options = {"model": two_turns[1], "env": two_turns[3], "distill_from": "tutor@1", "num_generations": 2}
    options |= {"steps": 4, "groups_per_step": 2, "learning_rate": 0.01, "holdout": 0, "beta": 0.1}
    settings = {"train.lag": lag, "checkpoint.save_steps": 2, "distill.weight": 0.5}
    grpoctl.train(settings, **options, name="whole")
    with pytest.raises(KeyboardInterrupt):
        grpoctl.train(settings, **options, name="broken", on_progress=interrupt_at(3))
    cli("gc")
    assert sorted(path.name for path in (home / "runs/tutor/checkpoints").iterdir()) == ["step-1", "step-3"]
    cli("resume", "broken")
    assert record(cli, "broken") == record(cli, "whole")
    assert_same_adapter(adapter(home, 4, "broken"), adapter(home, 4, "whole"))


def test_a_source_that_has_changed_is_refused(cli, letters, other, tiny_models):
    shutil.copytree(other, "source")
    cli("train", *letters, *QUICK, "--distill-from", "source")
    shutil.copytree(tiny_models("qwen2"), "source", dirs_exist_ok=True)
    assert "distils from changed" in cli("resume", "run1", "--steps", 3, status=2).output


def test_tasks_that_the_source_trained_on_are_not_held_out(cli, letters):
    cli("train", *letters, *QUICK, "--steps", 1, "--groups-per-step", 30, "--name", "tutor")
    assert "--distill-from trained on them" in cli("train", *letters, "--steps", 1, "--distill-from", "tutor").output
    with open_home() as home:
        assert not EpisodeStore(home, "tutor").task_ids("train") & EpisodeStore(home, "run2").task_ids("test")


def test_a_server_gives_the_scores_of_its_model_and_is_pinned(cli, home, two_turns, other, serve, tiny_models):  # noqa: F811
    options = ["train", *two_turns, *QUICK, "--set", "rollout.max_context=128", "--distill-from"]
    cli(*options, other, "--name", "local")
    cli(*options, serve(other).url + "/v1", "--name", "served")
    assert series("served", "distill/kl") == pytest.approx(series("local", "distill/kl"), abs=1e-3)
    further = ["resume", "served", "--steps", 3, "--set"]
    assert "distils from changed" in cli(*further, f"distill.server={serve(tiny_models('qwen2')).url}", status=2).output
    assert "does not answer" in cli(*further, f"distill.server={serve(other, dies_after=1).url}", status=1).output
    cli(*further, f"distill.server={serve(other).url}")
    assert len(series("served", "distill/kl")) == 3


def test_what_cannot_score_is_refused_before_any_weights_load(cli, letters, other, tiny_models, serve, loads):  # noqa: F811
    shutil.copytree(other, "foreign")
    words = json.loads(Path("foreign/tokenizer.json").read_text())
    words["model"]["vocab"] |= {"a": tokenizer().vocab["b"], "b": tokenizer().vocab["a"]}
    Path("foreign/tokenizer.json").write_text(json.dumps(words))
    several = serve(other)
    several.models["tuned"] = several.models["base"]
    for words, wanted in [
        (["foreign"], "another vocabulary"),
        ([serve("foreign").url], "another vocabulary"),
        ([tiny_models(max_position_embeddings=64)], "rollout.max_context=64"),
        ([serve(other, context=64).url], "rollout.max_context=63"),
        ([several.url], "serves base, tuned"),
        (["tund", "--set", f"distill.server={several.url}"], "Did you mean 'tuned'"),
        ([several.url, "--temperature", 0.7], "only at temperature 1"),
        ([serve(other, kind="sglang").url], "answered 404"),
        ([serve(other, dies_after=0).url], "does not answer"),
        (["nothing"], "Unknown run or folder"),
        ([other, "--set", "grpo.refill_rounds=1"], "acts through the reward"),
        ([other, "--curriculum", "adaptive"], "acts through the reward"),
        ([other, "--curriculum", "history"], "acts through the reward"),
        ([other, "--set", "distill.weight=0.5", "--num-generations", 1], "distill.weight=1"),
    ]:
        assert wanted in " ".join(cli("train", *letters, "--distill-from", *words, status=2).output.split())
    assert "Add --distill-from" in cli("train", *letters, "--set", "distill.weight=0.5", status=2).output
    assert not loads and not grpoctl.runs()
