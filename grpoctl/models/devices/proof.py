"""The proof that a device can train at all: a step of a tiny random model, against the same on the CPU."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from ..network import Network
from ..prefix.flex import failure

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
ROWS = [([*range(20), *range(first, first + 9)], range(20, 29)) for first in (30, 40)]


def obstacle_to_training(device: str) -> str | None:
    """What goes wrong on `device`, if anything does."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **SHAPE)).eval()
    try:
        ours = _step(copy.deepcopy(model).to(device), share_prefixes=True)
    except Exception as error:  # A back end may lack any operator.
        return failure(error)
    agree = all((a - b).norm() <= 1e-3 * b.norm() for a, b in zip(ours, _step(model, False), strict=True))
    return None if agree else "its results did not match the CPU's"


@torch.enable_grad()
def _step(model: Any, share_prefixes: bool) -> list[Tensor]:
    """The log-probs, their gradient, and how AdamW moves the weights."""
    weights = list(model.parameters())
    before = _flat(weights)
    logprobs = Network(model, torch.float32, share_prefixes).logprobs(ROWS)
    logprobs.sum().backward()
    torch.optim.AdamW(weights, lr=0.1, eps=0.1, fused=True).step()
    return [_flat([logprobs]), _flat([weight.grad for weight in weights]), _flat(weights) - before]


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu()
