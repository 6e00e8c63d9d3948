import pytest
import torch
from transformers import AutoModelForCausalLM

from grpoctl.core.errors import UsageError
from grpoctl.core.settings import ModelSettings
from grpoctl.models.base import describe_base
from grpoctl.models.network import Network
from grpoctl.models.policy import Policy
from grpoctl.models.rows import prove_rows


def attend_to_padding(inputs):
    return inputs | {"attention_mask": None}


def forget_the_cache(inputs):
    return inputs | {"cache": None, "attention_mask": inputs["attention_mask"][:, -inputs["input_ids"].shape[1] :]}


def count_decoded_tokens_from_zero(inputs):
    return inputs | {"position_ids": inputs["position_ids"] * (inputs["input_ids"].shape[1] > 1)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [attend_to_padding, forget_the_cache, count_decoded_tokens_from_zero])
def test_the_proof_catches_wrong_decoding(tiny_model, fault, dtype):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=dtype)
    prove_rows(network := Network(model, dtype, share_prefixes=False))
    model.model.register_forward_pre_hook(
        lambda _, arguments, inputs: (arguments, fault(inputs) if inputs["use_cache"] else inputs), with_kwargs=True
    )
    with pytest.raises(UsageError, match="away from an uncached forward pass"):
        prove_rows(network)


@pytest.mark.parametrize(
    ("architecture", "dtype", "four_bit"),
    [("mamba", "bf16", False), ("sliding", "fp16", False), ("hybrid_moe", "bf16", True)],
)
def test_rounding_is_not_taken_for_wrong_decoding(tiny_models, architecture, dtype, four_bit):
    settings = ModelSettings(name=tiny_models(architecture), device="cpu", dtype=dtype, load_in_4bit=four_bit)
    assert prove_rows(Policy(describe_base(settings), settings).network) is None
