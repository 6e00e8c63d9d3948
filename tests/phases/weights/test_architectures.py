import pytest
import stock
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpoctl.models import rows


def factors(result, name):
    return [value for key, value in load_file(f"{result['adapter']}/adapter_model.safetensors").items() if name in key]


@pytest.mark.parametrize(
    ("architecture", "trees"), [("mamba", False), ("falcon_h1", True), ("granite", True), ("diffllama", True)]
)
def test_an_architecture_trains_by_default_on_what_it_sampled(train, live, metric, tiny_models, architecture, trees):
    result = train("--model", base := tiny_models(architecture))
    assert live[0].policy.network.shares_prefixes == trees
    assert max(metric("run1", "sampler_gap")) < 1e-4
    assert all(factor.any() for factor in factors(result, "lora_B"))
    assert stock.gap(live[0].logprobs, stock.logprobs(stock.load(base, result["adapter"]))) < 1e-4


def test_a_target_that_a_mixer_never_calls_is_refused(train, tiny_models):
    assert "no effect" in train("--model", tiny_models("mamba"), lora__targets="in_proj,dt_proj", status=2)["error"]


def test_a_model_that_fails_in_4_bits_is_refused_with_the_cure(train, tiny_models):
    assert "Load it unquantised" in train("--model", tiny_models("mamba"), "--load-in-4bit", status=2)["error"]


def test_a_lora_that_peft_could_not_load_again_is_refused_with_targets_that_it_can(train, live, tiny_models):
    base = tiny_models("laguna")  # PEFT turns its `shared_experts.` into a name that no layer has.
    cure = train("--model", base, status=2)["error"].partition("--set ")[2]
    result = train("--model", base, "--set", cure)
    assert stock.gap(live[0].logprobs, stock.logprobs(stock.load(base, result["adapter"]))) < 1e-4


def test_a_model_without_a_cache_is_refused_before_its_weights_load(train, tiny_models, monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("Weights were loaded."))
    assert "cannot sample from rwkv" in train("--model", tiny_models("rwkv"), status=2)["error"]


def test_a_run_stops_where_the_plain_sampler_is_wrong(train, tiny_models, monkeypatch):
    monkeypatch.setattr("transformers.DynamicCache.reorder_cache", lambda cache, kept: None)
    assert "would sample wrongly" in train("--model", tiny_models("mamba"), status=2)["error"]


def test_the_plain_sampler_is_proved_once_in_a_run(train, monkeypatch):
    gaps, measure = [], rows._gap
    monkeypatch.setattr(rows, "_gap", lambda network: gaps.append(measure(network)) or gaps[-1])
    train(model__share_prefixes=False)
    assert len(gaps) == 1


def test_the_flags_for_rank_and_4_bits_have_their_effect(train, live, tiny_model):
    result = train("--lora-rank", 3, "--load-in-4bit")
    assert {len(factor) for factor in factors(result, "lora_A")} == {3}
    quantised, whole = (stock.logprobs(stock.load(tiny_model, four_bit=four_bit)) for four_bit in (True, False))
    assert stock.gap(live[0].reference, quantised) < 1e-4 < 0.01 < stock.gap(live[0].reference, whole)


@pytest.mark.parametrize(("rank", "said"), [(8, "lora.r will have no effect"), (16, "at its own rank, 4"), (4, None)])
def test_a_rank_given_to_a_continued_adapter_is_not_dropped_in_silence(cli, letters, tiny_model, rank, said):
    start, small = stock.make_adapter(tiny_model, "start"), ["--steps", 1, "--groups-per-step", 1, "--holdout", 0]
    output = cli("train", *letters, *small, "--adapter", start, "--lora-rank", rank).stderr
    assert said in output if said else "is continued" not in output
