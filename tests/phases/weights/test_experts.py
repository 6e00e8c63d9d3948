"""Mixtures of experts, and the recipe for one."""

import json
import math
from pathlib import Path

import pytest
import stock
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tiny import tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}
RECURRENT = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}


@pytest.fixture(scope="session")
def multimodal(tiny_models, tmp_path_factory):
    """The tiny hybrid mixture of experts, inside the class in which such models are published."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    text = AutoConfig.from_pretrained(tiny_models("hybrid_moe")).to_dict()
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    model, folder = AutoModelForImageTextToText.from_config(config), tmp_path_factory.mktemp("multimodal")
    assert type(model).__name__ == "Qwen3_5MoeForConditionalGeneration"
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def adapted(adapter):
    """The last names of the layers that have weights in the file, all of which must have trained."""
    tensors = load_file(Path(adapter, "adapter_model.safetensors"))
    assert all(tensor.any() for tensor in tensors.values())
    return {key.partition(".lora_")[0].rpartition(".")[2] for key in tensors}


@pytest.mark.parametrize(
    ("architecture", "changes", "layers"),
    [
        ("moe", {}, ATTENTION),
        # Dense layers beside the experts, and enough targets for PEFT to shorten their names.
        ("moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2}, ATTENTION | MLP),
        ("hybrid_moe", {}, ATTENTION | MLP | RECURRENT | {"shared_expert_gate"}),
    ],
)
@pytest.mark.parametrize("router", [False, True])
def test_what_trains_is_what_is_saved_and_what_stock_peft_loads(
    train, live, metric, tiny_models, architecture, changes, layers, router
):
    base = tiny_models(architecture, **changes)
    adapter = train("--model", base, "--beta", 0.1, lora__router=router)["adapter"]
    assert adapted(adapter) == layers | ({"gate"} if router else set())
    loaded = stock.load(base, adapter)
    assert {name for name, _ in loaded.get_base_model().named_parameters() if "lora_" in name} == set(
        live[0].policy.trainable
    )
    assert stock.gap(stock.logprobs(loaded), live[0].logprobs) < 1e-4
    assert stock.gap(stock.logprobs(stock.load(base)), live[0].reference) < 1e-5
    assert max(metric("run1", "sampler_gap")) < 1e-4


@pytest.mark.parametrize("architecture", ["moe", "hybrid_moe"])
def test_the_target_gate_is_counted_and_named_as_the_router(cli, letters, tiny_models, architecture):
    options = [*letters, "--model", tiny_models(architecture), "--steps", 1, "--holdout", 0, "--groups-per-step", 1]
    said = cli("train", *options, "--set", "lora.targets=gate").stderr
    assert "on 2 layers: gate. 2 of them are the mixture of experts' router" in said
    assert adapted(cli.json("show", "run1")["result"]["adapter"]) == {"gate"}
    assert (
        "dropout" in cli("train", *options, "--set", "lora.router=true", "--set", "lora.dropout=0.1", status=2).stderr
    )


def test_an_adapter_on_fused_experts_is_continued_but_not_stacked_on(train, live, tiny_models, home):
    base = tiny_models("moe")
    start = stock.make_adapter(base, "start", target_modules=["q_proj", "gate", *MLP])
    result = train("--model", base, "--adapter", start)
    assert stock.gap(live[0].reference, stock.logprobs(stock.load(base, start))) < 1e-5
    assert stock.gap(live[0].logprobs, stock.logprobs(stock.load(base, result["adapter"]))) < 1e-4
    config = json.loads(Path(start, "adapter_config.json").read_text())
    as_before_fusing = config | {"target_modules": ["q_proj", "gate", *MLP], "target_parameters": None}
    for fields in (config, as_before_fusing):
        Path(start, "adapter_config.json").write_text(json.dumps(fields))
        assert "lora.stack=false" in train("--model", base, "--adapter", start, lora__stack=True, status=2)["error"]


@pytest.mark.parametrize("targets", ["all-linear", r".*language_model.*\.(q|v)_proj"])
def test_an_adapter_made_on_the_multimodal_class_is_a_start(cli, train, live, multimodal, monkeypatch, targets):
    with monkeypatch.context() as patch:
        patch.setattr(stock, "load", AutoModelForImageTextToText.from_pretrained)
        start = stock.make_adapter(multimodal, "start", target_modules=targets)
    theirs = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(multimodal), start)
    result = train("--model", multimodal, "--adapter", start)
    assert stock.gap(live[0].reference, stock.logprobs(theirs)) < 1e-4
    assert stock.gap(live[0].logprobs, stock.logprobs(stock.load(multimodal, result["adapter"]))) < 1e-4
    assert cli.json("export", "run1", "--out", "out", "--merged")["logprob_gap"]["max"] < 1e-3


@pytest.fixture
def genesis(cli, letters):
    def genesis(base, *options):
        start = stock.make_adapter(base, "start")
        arguments = ["--recipe", "genesis", "--from-dpo", start, *letters, "--model", base, "--groups-per-step", 1]
        return cli.json("train", *arguments, "--holdout", 0, *options)

    return genesis


@pytest.mark.parametrize(("layout", "router"), [("text", False), ("text", True), ("multimodal", True)])
def test_genesis_runs_in_4_bits_on_its_own_architecture(
    cli, genesis, live, metric, tiny_models, multimodal, monkeypatch, layout, router
):
    base = multimodal if layout == "multimodal" else tiny_models("hybrid_moe")
    result = genesis(base, "--steps", 2, "--learning-rate", 1e-3, "--set", f"lora.router={router}")
    assert ("gate" in adapted(result["adapter"])) == router
    assert stock.gap(live[0].reference, stock.logprobs(stock.load(base, "start", four_bit=True))) < 1e-5
    assert stock.gap(live[0].logprobs, live[0].reference) > 0.01
    assert max(metric("run1", "sampler_gap")) < 1e-3
    cli("export", "run1", "--out", "out")
    monkeypatch.chdir("out")
    assert stock.gap(stock.follow(Path("README.md").read_text())["logprobs"], live[0].logprobs) < 1e-4


def test_genesis_follows_its_schedules_and_keeps_two_checkpoints(cli, genesis, live, metric, tiny_model):
    genesis(tiny_model, "--steps", 21, "--max-new-tokens", 2, "--set", "checkpoint.save_steps=5")
    # 5% of 21 steps, rounded up, is 2 steps of warm-up.
    cosine = [3e-6 * (1 + math.cos(math.pi * step / 19)) / 2 for step in range(19)]
    assert metric("run1", "learning_rate") == pytest.approx([1e-6, 2e-6, *cosine])
    assert metric("run1", "beta") == pytest.approx([0.04 - 0.0015 * step for step in range(21)])
    assert metric("run1", "updates") == [2] * 21
    assert cli.json("sql", "SELECT count(*) AS n FROM episodes") == [{"n": 21 * 4}]
    assert [file["step"] for file in cli.json("show", "run1")["files"] if file["kind"] == "checkpoint"] == [20, 21]
    layer = live[-1].policy.network.model.model.layers[0]
    assert layer.gradient_checkpointing
    assert type(layer.self_attn.q_proj.base_layer).__name__ == "Linear4bit"
    assert layer.self_attn.q_proj.scaling == {"start": 3, "default": pytest.approx(11.3137, abs=1e-4)}
    assert layer.self_attn.q_proj.r == {"start": 4, "default": 32}


def test_each_of_genesis_clips_and_its_beta_changes_the_update(genesis, metric, tiny_model):
    changes = ["run.seed=0", "grpo.epsilon=0.99", "grpo.epsilon_high=100", "grpo.beta_final=0.04"]
    options = ["--steps", 2, "--learning-rate", 5e-4, "--groups-per-step", 2, "--set", "model.load_in_4bit=false"]
    for change in changes:
        genesis(tiny_model, *options, "--set", change)
    recipe, no_floor, no_ceiling = (metric(f"run{n}", "clipped")[0] for n in (1, 2, 3))
    assert 0 < no_floor < recipe and 0 < no_ceiling < recipe
    decayed, constant = metric("run1", "loss"), metric("run4", "loss")
    assert decayed[0] == constant[0] and decayed[1] < constant[1]


def test_genesis_needs_only_an_adapter_and_prompts(cli, letters, tiny_model):
    start = stock.make_adapter(tiny_model, "start")
    options = ["--from-dpo", start, "--data", "letters.jsonl", "--model", tiny_model, "--max-new-tokens", 2]
    result = cli.json("train", "--recipe", "genesis", *options, "--steps", 1)
    assert list(result["test"]["parts"]) == ["combined"]
    assert cli.json("show", "run1")["settings"]["checkpoint"]["save_steps"] == 100
