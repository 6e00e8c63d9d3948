"""`sft` and `dpo` as runs: their updates against stock TRL's, their settings, resuming, and what follows them."""

import inspect
import json
import math
import signal
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import torch
from warm_starts import PAIRS, ROWS, TWO_TURNS, gap, save_rows, weights

import grpoctl
from grpoctl.core.settings import WarmStartSettings

KINDS = ["sft", "dpo"]
DPO_LOSSES = get_args(WarmStartSettings.model_fields["dpo_loss_type"].annotation)


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """They take longer than all the rest of a tiny run."""
    for plot in ("reward_curve", "training_panels"):
        monkeypatch.setattr(f"grpoctl.reporting.plots.{plot}", lambda *_: b"")


@pytest.fixture
def start(home, tiny_model):
    base = {"model.name": tiny_model, "warm_start.data": save_rows(ROWS), "train.learning_rate": 1e-3, "train.steps": 2}
    return lambda kind, settings=None, **more: getattr(grpoctl, kind)(base | (settings or {}), **more)


def series(result, name):
    return [value for _, value in grpoctl.show(result["run"])["metrics"][name]]


def stock_trl(kind, model, adapter, loss_type):
    """Three full-batch steps of the stock trainer, from the adapter."""
    import trl
    from datasets import Dataset
    from peft import PeftModel, get_peft_model_state_dict
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    columns = ["completion"] if kind == "sft" else ["chosen", "rejected"]
    data = Dataset.from_list([{"prompt": prompt.format(r["prompt"]), **{c: r[c] for c in columns}} for r in ROWS])
    policy = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), adapter, is_trainable=True)
    options = {"max_steps": 3, "learning_rate": 1e-3, "lr_scheduler_type": "linear", "adam_epsilon": 1e-4}
    options |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": [], "logging_steps": 1}
    if kind == "sft":
        trainer = trl.SFTTrainer(policy, trl.SFTConfig("stock", **options), None, data, processing_class=tokenizer)
    else:
        config = trl.DPOConfig("stock", beta=0.3, loss_type=[loss_type], **options)
        trainer = trl.DPOTrainer(policy, None, config, None, data, processing_class=tokenizer)
    trainer.train()
    return get_peft_model_state_dict(policy), trainer.state.log_history[:3]


@pytest.mark.parametrize(("kind", "loss_type"), [("sft", "sigmoid"), *(("dpo", name) for name in DPO_LOSSES)])
@pytest.mark.usefixtures("trl_on_a_cpu")
def test_training_from_an_adapter_equals_stock_trl(start, tiny_model, kind, loss_type):
    first = start("sft", {"train.learning_rate": 1e-2})
    settings = {"model.adapter": "run1", "train.steps": 3, "train.adam_epsilon": 1e-4, "train.micro_batch_tokens": 90}
    ours = start(kind, settings | {"warm_start.dpo_beta": 0.3, "warm_start.dpo_loss_type": loss_type})
    theirs, history = stock_trl(kind, tiny_model, first["adapter"], loss_type)
    assert gap(weights(ours), theirs) < 1e-5 < 1e-3 < gap(weights(ours), weights(first))
    rewards = ["rewards/chosen", "rewards/rejected", "rewards/margins"] if kind == "dpo" else []
    for name in ("loss", "grad_norm", "learning_rate", *rewards):
        assert series(ours, name) == pytest.approx([float(row[name]) for row in history], rel=1e-3, abs=1e-5)
    if kind == "dpo":  # In the first step the sides tie, and rounding decides.
        assert series(ours, "rewards/accuracies")[1:] == [float(row["rewards/accuracies"]) for row in history[1:]]


KILLED = """
import json, os, signal, sys, grpoctl
settings = json.loads(sys.argv[1])
grpoctl.dpo(settings, name="killed", on_progress=lambda event: event.done == 3 and os.kill(os.getpid(), signal.SIGKILL))
"""
BROKEN = {"train.steps": 5, "checkpoint.save_steps": 2, "warm_start.batch_size": 3, "lora.dropout": 0.2}


def test_a_killed_run_resumes_to_the_unbroken_runs_adapter(start, tiny_model, write):
    start("sft")
    settings = BROKEN | {"model.name": tiny_model, "model.adapter": "run1"}
    settings |= {"warm_start.data": "rows.jsonl", "train.learning_rate": 1e-3}
    write("wandb.py", "raise RuntimeError('a broken install')")  # The process sees this one, and has no need of it.
    assert subprocess.run([sys.executable, "-c", KILLED, json.dumps(settings)]).returncode == -signal.SIGKILL
    assert grpoctl.show("killed")["status"] == "interrupted"
    resumed, unbroken = grpoctl.resume("killed"), start("dpo", settings)
    assert gap(weights(resumed), weights(unbroken)) < 1e-5
    assert series(resumed, "loss") == pytest.approx(series(unbroken, "loss"), abs=1e-5)


def interrupt(event):
    if event.stage == "Training" and event.done == 3:
        raise KeyboardInterrupt


def test_a_resume_refuses_changed_examples_and_goes_on_with_the_same(start):
    with pytest.raises(KeyboardInterrupt):
        start("sft", BROKEN, on_progress=interrupt)
    save_rows(ROWS[1:])
    with pytest.raises(grpoctl.UsageError, match="the examples changed"):
        grpoctl.resume("run1")
    save_rows(ROWS)
    assert gap(weights(grpoctl.resume("run1")), weights(start("sft", BROKEN))) < 1e-5


def test_more_steps_extend_a_run_and_leave_its_past_as_it_was(start):
    start("sft")
    extended = grpoctl.resume("run1", steps=4)
    assert series(extended, "learning_rate") == pytest.approx([1e-3, 0.5e-3, 0.5e-3, 0.25e-3])
    before = weights(extended)
    for state in Path(extended["adapter"]).parents[1].glob("states/*"):
        state.write_bytes(b"damaged")
    assert gap(weights(grpoctl.resume("run1")), before) < 1e-5


@pytest.mark.parametrize(
    "setting",
    [{"lora.alpha": 4}, {"lora.dropout": 0.5}, {"model.dtype": "bf16"}, {"model.load_in_4bit": True}],
    ids=str,
)
def test_model_settings_change_what_is_learnt_but_not_the_first_loss(start, setting):
    plain, changed = start("dpo"), start("dpo", setting)
    assert series(changed, "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert 1e-5 < gap(weights(plain), weights(changed)) < 0.01


def test_gradient_checkpointing_recomputes_layers_and_changes_nothing(start, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    calls, forward = [], LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: calls.append(1) or forward(self, x))
    monkeypatch.setattr("grpoctl.models.cpu.llama.MODEL_TYPES", ())  # It would bypass the layers that are counted.
    plain, without = start("dpo"), len(calls)
    assert gap(weights(plain), weights(start("dpo", {"train.gradient_checkpointing": True}))) < 1e-6
    assert len(calls) - without == without + 2 * 2  # Two layers, two steps.


@pytest.mark.parametrize("settings", [{"lora.enabled": False}, {"lora.stack": True, "model.adapter": "run1"}], ids=str)
def test_all_weights_or_a_stacked_lora_train_against_their_start(start, settings):
    start("sft")
    first, second = series(start("dpo", settings), "loss")
    assert first == pytest.approx(math.log(2), abs=1e-6)
    assert second < first - 0.01


def test_a_mixture_of_experts_with_recurrent_layers_trains(start, tiny_models):
    first, second = series(start("sft", {"model.name": tiny_models("hybrid_moe")}), "loss")
    assert second < first - 0.01


def test_a_gradient_that_is_not_finite_is_counted_and_changes_nothing(start, monkeypatch):
    monkeypatch.setattr("grpoctl.learning.optimiser.Optimiser.backward", lambda _, loss: (loss * math.nan).backward())
    result = start("sft")
    assert series(result, "skipped_updates") == [1, 1]
    assert all(torch.count_nonzero(value) == 0 for name, value in weights(result).items() if "lora_B" in name)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_needs_no_environment_and_leaves_nothing_else_behind(cli, home, tiny_model, monkeypatch, kind):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *_, **__: sent.append(1))
    options = ["--data", save_rows(ROWS), "--num-train-epochs", 1.5, "--batch-size", 2, "--json"]
    said = cli(kind, "--model", tiny_model, *options).stderr.splitlines()
    assert [line.split()[0] for line in said if "LoRA" not in line] == ["Run", "rows.jsonl:", "step", "step", "step"]
    assert not sent and sorted(path.name for path in home.parent.iterdir()) == ["home", "rows.jsonl"]
    assert {file.suffix for file in (home / "runs/run1").rglob("*")} == {"", ".safetensors", ".json", ".png"}


def test_train_does_not_take_a_warm_starts_examples_for_its_tasks(cli, write, tiny_model):
    env = write("two.py", TWO_TURNS) + ":TwoTurns"
    cli("collect", "--env", env, "--policy", "expert")
    dpo = cli.json("dpo", "--model", tiny_model, "--data", save_rows(PAIRS), "--beta", 0.5, "--steps", 1)
    assert "test" not in dpo and cli.json("show", "run2")["settings"]["warm_start"]["dpo_beta"] == 0.5
    cli("train", "--from-dpo", dpo["adapter"], "--steps", 1, "--groups-per-step", 1)
    shown = cli.json("show", "run3")
    assert shown["env"].endswith("TwoTurns") and shown["parent"] == "run2"
    assert (shown["settings"]["data"]["path"], shown["settings"]["rollout"]["max_turns"]) == (None, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_warm_start_from_a_run_ends_with_a_test_that_compare_uses(cli, write, tiny_model, kind):
    cli("collect", "--env", write("two.py", TWO_TURNS) + ":TwoTurns", "--model", tiny_model)
    result = cli.json(kind, "--from-run", "run1")
    assert result["steps"] == {"sft": 3, "dpo": 1}[kind]  # Its epochs, not the environment's steps for GRPO.
    assert cli.json("compare", "run2")["tasks"] == result["test"]["tasks"] == 2
    assert [(run["kind"], run["parent"]) for run in cli.json("runs")] == [("collect", None), (kind, "run1")]


@pytest.mark.parametrize("name", ["collect", "evaluate", "train", "sft", "dpo"])
def test_each_phase_is_a_function_that_help_can_describe(name):
    phase = getattr(grpoctl, name)
    assert inspect.isfunction(phase) and phase.__name__ == name and "dotted keys" in phase.__doc__
    assert {"settings", "name", "recipe", "config", "on_progress"} <= inspect.signature(phase).parameters.keys()
