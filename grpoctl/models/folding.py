"""Faster decoding on a CPU: each linear layer, with its LoRA folded in, as a separate copy packed for oneDNN."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from .network import Network

TYPICAL_ROWS = 16


@contextmanager
def folded(network: Network) -> Iterator[int]:
    """Within this, the linear layers run on the copies; yields their number. The weights themselves are untouched."""
    layers = list(_foldable(network.model)) if _worthwhile(network) else []
    try:
        with torch.no_grad():
            for layer in layers:
                layer.forward = _packed_forward(layer)
        yield len(layers)
    finally:
        for layer in layers:
            layer.__dict__.pop("forward", None)


def _worthwhile(network: Network) -> bool:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return (
        network.device.type == "cpu"
        and network.dtype == torch.float32
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and 4 * network.model.num_parameters() < memory / 4
    )


def _foldable(module: nn.Module) -> Iterator[Any]:
    for child in module.children():
        if "forward" in child.__dict__:  # Someone else's hook.
            continue
        if isinstance(child, lora.LoraLayer):
            simple = type(child) is lora.Linear and not child.lora_variant and not any(child.lora_bias.values())
            if simple and type(child.base_layer) is nn.Linear:
                yield child
        elif type(child) is nn.Linear:
            yield child
        else:
            yield from _foldable(child)


def _packed_forward(layer: Any) -> Callable[[Tensor], Tensor]:
    weight, bias = layer.weight, layer.bias
    for name in getattr(layer, "active_adapters", []):
        if name in layer.lora_A:
            weight = torch.addmm(
                weight, layer.lora_B[name].weight, layer.lora_A[name].weight, alpha=layer.scaling[name]
            )
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), TYPICAL_ROWS)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, packed, bias, "none", [], "")
