"""Starting from an adapter, and what trains."""

import json
import math
import shutil
from pathlib import Path

import pytest
import stock
import torch
from safetensors.torch import load_file, save_file

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def start(tiny_model, home):
    return stock.make_adapter(tiny_model, "start")


def weights(result, name=WEIGHTS):
    return load_file(Path(result["adapter"], name))


@pytest.mark.parametrize("stack", [False, True])
def test_the_reference_is_the_starting_adapter_throughout_and_after_a_resume(
    cli, train, live, metric, tiny_model, start, stack
):
    train("--from-dpo", start, "--beta", 0.1, "--steps", 5, lora__stack=stack)
    cli("resume", "run1", "--steps", 6)
    kl, started = metric("run1", "kl"), stock.logprobs(stock.load(tiny_model, start))
    assert kl[0] < 1e-6 and min(kl[1:]) > 1e-4
    assert len(live) == 2
    for seen in live:
        assert stock.gap(seen.reference, started) < 1e-5
        assert stock.gap(seen.logprobs, started) > 0.1


def test_every_weight_of_an_adapter_saved_for_inference_trains(train, start):
    assert json.loads(Path(start, "adapter_config.json").read_text())["inference_mode"]
    before, after = load_file(Path(start, WEIGHTS)), weights(train("--adapter", start))
    assert before.keys() == after.keys()
    assert not any(torch.equal(before[key], after[key]) for key in before)


def test_a_start_that_cannot_be_loaded_whole_is_an_error_and_leaves_no_run(cli, train, start, tiny_models, hub):
    tensors = load_file(Path(start, WEIGHTS))
    strays = {key.replace("layers", "blocks"): value for key, value in tensors.items()}
    for name, content in {"strays": strays, "half": dict(list(tensors.items())[:4]), "cut": tensors}.items():
        save_file(content, Path(shutil.copytree(start, name), WEIGHTS))
    Path("cut", WEIGHTS).write_bytes(Path(start, WEIGHTS).read_bytes()[:100])
    for options, cause in [
        (["./strat"], "no folder"),
        (["strat"], "Unknown run or folder"),
        (["."], "Did you mean"),
        (["strays"], "8 of its weights match no layer"),
        (["half"], "4 are missing"),
        (["cut"], "does not fit"),
        ([start, "--model", tiny_models(hidden_size=32)], "does not fit"),
    ]:
        assert cause in train("--adapter", *options, status=2)["error"]
    assert cli.json("runs") == []


@pytest.mark.parametrize("stack", [False, True])
def test_tiny_adapter_values_survive_a_4_bit_base(train, live, tiny_model, home, stack):
    start = stock.make_adapter(tiny_model, "start", spread=2e-4)
    train("--adapter", start, model__load_in_4bit=True, lora__stack=stack)
    unmerged, bare = (stock.logprobs(stock.load(tiny_model, adapter, four_bit=True)) for adapter in (start, None))
    assert stock.gap(live[0].reference, unmerged) < 1e-5
    assert stock.gap(live[0].reference, bare) > 1e-3


def test_rslora_has_one_scale_in_learner_sampler_and_export(cli, train, live, metric, tiny_model):
    train(lora__use_rslora=True, lora__r=32, lora__alpha=64)
    cli("export", "run1", "--out", "out")
    by_hand, tensors = stock.load(tiny_model), load_file(Path("out", WEIGHTS))
    for key in (key for key in tensors if "lora_A" in key):
        layer = by_hand.get_submodule(key.removeprefix("base_model.model.").partition(".lora_A")[0])
        layer.weight.data += 11.313708 * tensors[key.replace("lora_A", "lora_B")] @ tensors[key]
    assert stock.gap(stock.logprobs(by_hand), live[0].logprobs) < 1e-4
    assert stock.gap(stock.logprobs(stock.load(tiny_model, "out")), live[0].logprobs) < 1e-4
    assert metric("run1", "sampler_gap")[1] < 1e-4


def test_a_target_that_matches_nothing_is_an_error_even_beside_one_that_does(train):
    assert "Did you mean 'v_proj'" in train(lora__targets="q_proj,v_porj", status=2)["error"]


def test_sft_then_grpo_then_export_gives_the_trained_policy_in_a_new_process(cli, train, write, live, tiny_model):
    rows = [{"prompt": f"Say {n}.", "completion": "hello there"} for n in range(16)]
    write("examples.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    options = ["--model", tiny_model, "--steps", 2, "--learning-rate", 0.003, "--holdout", 0]
    warm = cli.json("sft", "--data", "examples.jsonl", *options)
    train("--adapter", "run1", "--env", "prompts")
    cli("export", "run2", "--out", "out")
    card = Path("out/README.md").read_text()
    (loaded,) = stock.follow_in_a_new_process([(card, "out")])
    assert stock.gap(loaded["logprobs"], live[-1].logprobs) < 1e-4
    assert stock.gap(live[-1].reference, stock.logprobs(stock.load(tiny_model, warm["adapter"]))) < 1e-5
    assert stock.gap(live[-1].reference, stock.logprobs(stock.load(tiny_model))) > 0.01
    assert "| `run1` | SFT |" in card


def test_each_way_to_name_a_checkpoint_starts_from_its_weights(cli, train, live, home):
    worst = {"checkpoint__greater_is_better": False, "checkpoint__save_total_limit": 3, "eval__eval_steps": 1}
    train("--holdout", 0.1, "--steps", 3, **worst)
    scores = dict(cli.json("show", "run1")["metrics"]["val/reward"][1:])
    best, trained = min(scores, key=lambda step: (scores[step], -step)), list(live)
    assert best != 3
    folder = home / "runs" / "run1"
    steps = {"run1": best, "run1@best": best, "run1@last": 3, "run1@2": 2, folder / "checkpoints" / "step-3": 3}
    for ref, step in (steps | {folder: best}).items():
        run = cli.json("show", train("--from-dpo", ref, "--steps", 1)["run"])
        assert (run["parent"], run["parent_step"], run["settings"]["grpo"]["beta"] > 0) == ("run1", step, False)
        assert stock.gap(live[-1].reference, trained[step - 1].logprobs) < 1e-5
    assert "steps 1, 2, 3" in train("--adapter", "run1@9", status=2)["error"]


@pytest.mark.usefixtures("trl_on_a_cpu")
def test_a_checkpoint_of_stock_trl_brings_its_base_and_a_kl_penalty(cli, letters, live, metric, tiny_model):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    pairs = Dataset.from_list([{"prompt": "Say 1.", "chosen": " one", "rejected": " 11"}] * 2)
    config = DPOConfig("theirs", max_steps=1, learning_rate=0.01, use_cpu=True, bf16=False, report_to=[])
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1)
    trainer = DPOTrainer(tiny_model, args=config, train_dataset=pairs, peft_config=lora)
    trainer.train()
    cli("train", "--from-dpo", "theirs/checkpoint-1", *letters[2:], "--steps", 1, "--holdout", 0)
    assert stock.gap(live[0].reference, stock.logprobs(trainer.model.eval())) < 1e-5
    assert metric("run1", "beta") == [0.04] and metric("run1", "kl")[0] < 1e-6


@pytest.mark.parametrize(
    ("options", "stack"),
    [
        ({"use_dora": True}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"target_modules": r".*\.0\..*_proj", "use_rslora": True, "alpha_pattern": {"o_proj": 3}}, False),
        ({"target_modules": ["embed_tokens", "lm_head", "q_proj"]}, True),
        ({"layers_to_transform": [1], "alpha_pattern": {"q_proj": 3}}, True),
    ],
)
def test_adapters_with_pefts_other_features_train_and_load_again(train, live, metric, tiny_model, home, options, stack):
    start = stock.make_adapter(tiny_model, "start", **options)
    result = train("--adapter", start, lora__stack=stack, lora__targets="k_proj,q_proj")
    assert stock.gap(live[0].reference, stock.logprobs(stock.load(tiny_model, start))) < 1e-5
    assert stock.gap(live[0].logprobs, stock.logprobs(stock.load(tiny_model, result["adapter"]))) < 1e-4
    assert stock.gap(live[0].logprobs, live[0].reference) > 0.01
    assert max(metric("run1", "sampler_gap")) < 1e-4


def test_what_could_not_be_saved_as_one_adapter_is_refused(train, tiny_model, start):
    dora = stock.make_adapter(tiny_model, "dora", use_dora=True)
    assert "use_dora" in train("--adapter", dora, lora__stack=True, status=2)["error"]
    assert "--from-dpo" in train(lora__stack=True, status=2)["error"]
    assert "--merged" in train("--adapter", start, lora__enabled=False, status=2)["error"]
    assert "4-bit" in train(model__load_in_4bit=True, lora__enabled=False, status=2)["error"]


def test_a_shape_given_to_a_continued_adapter_is_said_to_have_no_effect(cli, letters, start):
    said = cli("train", *letters, "--adapter", start, "--steps", 1, "--holdout", 0, "--set", "lora.r=8").stderr
    assert "lora.r will have no effect" in said


def test_all_weights_train_resume_evaluate_and_start_another_run(cli, train, live, metric, tiny_model):
    options = ["--beta", 0.1, "--learning-rate", 1e-3, "--set", "lora.enabled=false"]
    unbroken = weights(train(*options), "model.safetensors")
    train(*options, "--steps", 1)
    resumed = weights(cli.json("resume", "run2", "--steps", 2), "model.safetensors")
    base = load_file(Path(tiny_model, "model.safetensors"))
    torch.testing.assert_close(resumed, unbroken, atol=1e-6, rtol=0)
    assert not any(torch.equal(resumed[key], base[key]) for key in base)
    assert metric("run2", "kl")[0] < 1e-6 < metric("run2", "kl")[1]
    assert stock.gap(live[-1].reference, stock.logprobs(stock.load(tiny_model))) < 1e-5
    tested = train("--adapter", "run2", "--holdout", 0.1, "--steps", 1)
    assert stock.gap(live[-1].reference, live[-2].logprobs) < 1e-5
    cli("eval", "run3")
    played = "SELECT task_id, messages FROM episodes WHERE split = 'test' AND run = '{}' AND step = {} ORDER BY 1"
    evaluated, at_end, at_start = (
        cli.json("sql", played.format(*at)) for at in [("run4", 0), ("run3", 1), ("run3", 0)]
    )
    assert tested["checkpoint"] == 1 and evaluated == at_end != at_start


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("what", ["stacked", "all"])
def test_half_precision_trains_weights_that_are_held_in_fp32(train, live, metric, start, tiny_model, dtype, what):
    options = ["--adapter", start, "--set", "lora.stack=true"] if what == "stacked" else ["--set", "lora.enabled=false"]
    result = train(*options, "--beta", 0.1, "--learning-rate", 1e-3, model__dtype=dtype)
    assert metric("run1", "updates") == [1, 1]
    assert metric("run1", "kl")[0] < 1e-3 < metric("run1", "kl")[1] < math.inf
    assert live[0].policy.network.dtype.itemsize == 2
    assert {p.dtype for p in live[0].policy.trainable.values()} == {torch.float32}
    if what == "stacked":
        loaded = stock.load(tiny_model, result["adapter"], dtype=live[0].policy.network.dtype)
        assert stock.gap(stock.logprobs(loaded), live[0].logprobs) < 0.1


def test_dropout_changes_the_gradient_but_not_the_samples_and_resumes_exactly(cli, train, metric, start):
    train("--adapter", start)
    unbroken = weights(train("--adapter", start, lora__dropout=0.3))
    train("--adapter", start, "--steps", 1, lora__dropout=0.3)
    torch.testing.assert_close(weights(cli.json("resume", "run3", "--steps", 2)), unbroken, atol=1e-6, rtol=0)
    assert metric("run1", "reward")[0] == metric("run2", "reward")[0]
    assert metric("run1", "grad_norm")[0] != pytest.approx(metric("run2", "grad_norm")[0], rel=1e-3)
