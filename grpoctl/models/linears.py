"""Faster linear layers on a CPU: a frozen matrix and its LoRAs as one step, forward and backward.

PEFT makes three more passes over each layer's output, which cost about a fifth of an update.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from .packed import can_pack, pack

# With more rows, arithmetic is the bound, and the plain product does that a little faster.
MOST_PACKED_ROWS = 200


class FusedLinear:
    """Stands in for the `forward` of a frozen layer, with or without LoRAs. It changes no weight."""

    def __init__(self, layer: Any, packing: bool) -> None:
        names = [name for name in getattr(layer, "active_adapters", []) if name in layer.lora_A]
        self.layer, self.weight, self.bias = layer, layer.weight, layer.bias
        self.factors = [part[name].weight for name in names for part in (layer.lora_A, layer.lora_B)]
        self.scales = [layer.scaling[name] for name in names]
        self.dropouts = [drop for name in names if isinstance(drop := layer.lora_dropout[name], nn.Dropout)]
        self.packed = pack(self.weight, self.bias) if packing else None

    def __call__(self, x: Tensor) -> Tensor:
        if self.dropouts and any(dropout.training for dropout in self.dropouts):
            return type(self.layer).forward(self.layer, x)  # type: ignore[no-any-return]
        factors = self.factors if self.factors and not self.layer.disable_adapters else []
        rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
        y = _step(self, rows, *factors) if torch.is_grad_enabled() else self.compute(rows, factors)[0]
        return y if rows is x else y.view(*x.shape[:-1], -1)

    def compute(self, x: Tensor, factors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The output [n, out], and each LoRA's narrow middle [n, rank]."""
        if self.packed and x.shape[0] <= MOST_PACKED_ROWS:
            y, pending = self.packed.unscaled(x), self.packed.scale
        else:
            y, pending = nn.functional.linear(x, self.weight, self.bias), 1.0
        middles = []
        for a, b, scale in zip(factors[::2], factors[1::2], self.scales, strict=False):
            middles.append(nn.functional.linear(x, a))
            y.addmm_(middles[-1], b.T, beta=pending, alpha=scale)
            pending = 1.0
        return y if pending == 1 else y.mul_(pending), middles


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: FusedLinear, x: Tensor, *factors: Tensor) -> Tensor:
        y, middles = fused.compute(x, factors)
        ctx.fused, ctx.count = fused, len(factors)
        ctx.save_for_backward(*factors, *middles, x if factors else None)
        return y

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Any:
        *saved, x = ctx.saved_tensors
        factors, middles, wanted = saved[: ctx.count], saved[ctx.count :], ctx.needs_input_grad
        to_x = slope @ ctx.fused.weight if wanted[1] else None
        to_factors: list[Tensor | None] = []
        for index, middle in enumerate(middles):
            a, b, scale = factors[2 * index], factors[2 * index + 1], ctx.fused.scales[index]
            to_middle = (slope @ b).mul_(scale)
            to_factors.append(to_middle.T @ x if wanted[2 + 2 * index] else None)
            to_factors.append(((middle * scale).T @ slope).T if wanted[3 + 2 * index] else None)
            if to_x is not None:
                to_x.addmm_(to_middle, a)
        return None, to_x, *to_factors


_step: Callable[..., Tensor] = _Step.apply


def fuse(model: Any) -> list[FusedLinear]:
    """Make the model's frozen linear layers take the fused step. Packed copies are made only if memory is ample."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    packing = can_pack() and 4 * model.num_parameters() < memory / 3
    fused = [FusedLinear(layer, packing) for layer in _fusable(model)]
    for one in fused:
        one.layer.forward = one
    return fused


def unfuse(fused: Sequence[FusedLinear]) -> None:
    for one in fused:
        del one.layer.forward


def _fusable(module: nn.Module) -> Iterator[Any]:
    for child in module.children():
        if "forward" in child.__dict__:  # Someone else's hook.
            continue
        if isinstance(child, lora.LoraLayer):
            simple = type(child) is lora.Linear and not child.lora_variant and not any(child.lora_bias.values())
            if simple and _frozen_linear(child.base_layer):
                yield child
        elif _frozen_linear(child):
            yield child
        elif not hasattr(child, "modules_to_save"):  # PEFT freezes and thaws those as it goes.
            yield from _fusable(child)


def _frozen_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not any(parameter.requires_grad for parameter in layer.parameters())
