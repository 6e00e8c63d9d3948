"""Against a real vLLM server and a real model."""

import json
import os
import signal
from contextlib import suppress

import psutil
import pytest

import grpoctl
from grpoctl.core.settings import ModelSettings, SamplerSettings
from grpoctl.rollout.samplers.vllm_process import arguments, running_vllm

pytestmark = pytest.mark.skipif("VLLM_COMMAND" not in os.environ, reason="needs a vLLM server: make test-backends")
VLLM = {"sampler.kind": "vllm", "sampler.command": os.environ.get("VLLM_COMMAND"), "rollout.max_context": 1024}


def gap(run):
    return max(value for _, value in grpoctl.show(run)["metrics"]["sampler_gap"])


@pytest.mark.parametrize("lag", [0, 1], ids=["in turn", "lag"])
def test_the_demo_task_is_learnt_though_the_server_is_killed_in_mid_step(home, lag):
    def kill(event):
        steps.extend([event.done] if event.stage == "Training" and event.metrics else [])
        if steps[-1:] == [2 - lag] and event.stage == "Playing" and event.done:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)

    steps, query = [], "SELECT step, split, task_id, sample, reward, messages FROM episodes"
    with pytest.raises(grpoctl.RunError, match="does not answer"):
        sizes = {"train.steps": 7 + lag, "train.lag": lag, "rollout.max_concurrency": 24}
        grpoctl.train(VLLM | sizes, recipe="demo", on_progress=kill)
    kept = grpoctl.sql(query)
    assert 0 < sum(row["step"] == 3 for row in kept) < 32
    result = grpoctl.resume("run1")
    assert all(row in grpoctl.sql(query) for row in kept)
    print("success:", result["start"]["success_rate"], result["test"]["success_rate"], "gap:", gap("run1"))
    assert result["start"]["success_rate"] < 0.2 and result["test"]["success_rate"] > 0.85
    assert result["difference"]["verdict"] == "better" and gap("run1") < 1e-3


@pytest.mark.parametrize("lag", [0, 1], ids=["in turn", "lag"])
def test_multi_turn_linalg_trains(home, lag):
    sizes = {"rollout.num_generations": 3, "train.groups_per_step": 1, "rollout.max_new_tokens": 24}
    changes = {"data.holdout": 0, "teacher.policy": "expert", "train.learning_rate": 1e-4}
    grpoctl.train(VLLM | sizes | changes | {"train.steps": 2 + lag, "train.lag": lag}, recipe="linalg-small")
    assert grpoctl.sql("SELECT max(json_array_length(messages)) AS n FROM episodes WHERE NOT teacher")[0]["n"] > 4
    print("gap:", gap("run1"))
    assert gap("run1") < 1e-3


@pytest.mark.parametrize("lag", [0, 1], ids=["in turn", "lag"])
def test_all_weights_are_reloaded(cli, letters, tiny_models, lag):
    server = ["--sampler", "vllm", "--set", f"sampler.command={VLLM['sampler.command']}", "--set", "lora.enabled=false"]
    options = ["train", *letters, *server, "--steps", 3, "--learning-rate", 1e-3, "--holdout", 0]
    options += ["--set", f"train.lag={lag}"]
    shape = {"hidden_size": 256, "max_position_embeddings": 256}
    assert "tied" in cli(*options, "--model", tiny_models(**shape, tie_word_embeddings=True), status=2).output
    cli(*options, "--model", tiny_models(**shape))
    print("gap:", gap("run1"))
    assert gap("run1") < 1e-4


def test_a_prefill_stop_strings_and_min_p_give_what_they_give_locally(home):
    rows = ["Count from one to ten, with commas.", "List five fruits, with commas."]
    # With a min-p of 1 only the top token is left, at any temperature.
    options = {"data": rows, "reward": "repetition", "prefill": "Here:", "stop": [","], "num_generations": 2}
    grpoctl.collect(VLLM | {"rollout.min_p": 1.0}, **options, max_new_tokens=24, name="served")
    grpoctl.collect({"sampler.kind": "local"}, **options, max_new_tokens=24, temperature=0, name="local")
    query = "SELECT json_extract(messages, '$[1].content') AS reply, outcome FROM episodes WHERE run = '{}' ORDER BY 1"
    served = grpoctl.sql(query.format("served"))
    print(served)
    assert served == grpoctl.sql(query.format("local")) and any(row["outcome"] == "finished" for row in served)
    assert all(row["reply"].startswith("Here:") and "," not in row["reply"] for row in served)


def test_a_served_model_scores_the_policys_tokens_as_it_does_locally(cli, letters, tiny_models, tmp_path):
    source, sampler = (
        tiny_models(hidden_size=256, max_position_embeddings=256),
        SamplerSettings(command=VLLM["sampler.command"]),
    )
    options = ["train", *letters, "--steps", 3, "--num-generations", 3, "--holdout", 0, "--learning-rate", 1e-3]
    words = arguments(sampler, ModelSettings(name=source, dtype="fp32", device="cpu"), 128, 0, 1.0)
    with running_vllm(sampler, words, tmp_path / "vllm.log") as server:
        assert "rollout.max_context=127" in cli(*options, "--distill-from", server.url, status=2).output
        options += ["--set", "rollout.max_context=127"]
        cli(*options, "--distill-from", server.url, "--name", "served")
    cli(*options, "--distill-from", source, "--name", "local")
    served, local = (dict(grpoctl.show(run)["metrics"]["distill/kl"]) for run in ("served", "local"))
    print("KL:", served, local)
    assert served == pytest.approx(local, abs=1e-3) and min(local.values()) > 0.1


def test_the_server_takes_the_context_that_fits_and_longer_ones_are_sampled_whole(cli, letters, write, tiny_models):
    small = 'sampler.arguments=["--block-size", "32", "--num-gpu-blocks-override", "5"]'
    server = ["--sampler", "vllm", "--set", f"sampler.command={VLLM['sampler.command']}", "--set", small]
    model = ["--model", tiny_models(hidden_size=256, max_position_embeddings=2**18)]
    write("letters.jsonl", "".join(json.dumps({"prompt": "Say more. " * count}) + "\n" for count in (1, 20)))
    sizes = ["--steps", 3, "--num-generations", 3, "--groups-per-step", 2, "--holdout", 0]
    assert "room for contexts of 128" in cli("train", *letters, *model, *server, *sizes).output
    print("gap:", gap("run1"))
    assert gap("run1") < 1e-4
