"""Chooses the CPU passes for a model, and keeps only those that give its own logits and gradients."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...core.progress import log
from ..prefix.attention import NewNodes
from ..probing import perturbed
from .linears import fuse, fused_layers, unfuse
from .llama import llama_forward

TOLERANCE = 1e-3

Forward = Callable[[Tensor, Tensor, Sequence[NewNodes], Tensor | None], Tensor]
"""A stand-in for transformers' forward pass over trees. See `LlamaForward`."""


def choose_passes(model: Any, trees: bool, probe: Callable[[Forward | None], Tensor]) -> Forward | None:
    """Fuse the model's linear layers, and give a faster forward pass over `trees` if there is one.

    `probe` gives the logits of a fixed input, by the pass that it is given or else by transformers'.
    """
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad and ".lora_" in name}

    def results(forward: Forward | None) -> list[Tensor]:
        with torch.no_grad():
            logits = probe(forward)
        if not weights:
            return [logits]
        with torch.enable_grad():
            loss = probe(forward).log_softmax(-1)[:, 0].sum()
        return [logits, *torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)]

    with perturbed(model):
        plain = results(None)
        fuse(model)
        with suppress(AttributeError, RuntimeError, TypeError):  # Remote code may borrow a known model type.
            if trees and (forward := llama_forward(model)):
                if _agree(results(forward), plain):
                    for layer in fused_layers(model):  # What is not packed by now serves only gradient checkpointing.
                        layer.forward.stack.packing = False
                    return forward
                log.info("The CPU's own forward pass did not match the model's. Taking that of transformers.")
        with suppress(RuntimeError, TypeError):
            if _agree(results(None), plain):
                return None
    log.info("Fused linear layers did not match the model's own. Taking the plain ones.")
    unfuse(model)
    return None


def _agree(ours: Sequence[Tensor], plain: Sequence[Tensor]) -> bool:
    """Compare each tensor alone. The median norm is a floor, for gradients that are 0 but for rounding."""
    floor = torch.stack([tensor.norm() for tensor in plain]).median()
    return all((a - b).norm() <= TOLERANCE * b.norm().maximum(floor) for a, b in zip(ours, plain, strict=True))
