"""Faster linear layers on a CPU: frozen matrices and their LoRAs as one step, forward and backward.

PEFT makes three more passes over each layer's output, which cost about a fifth of an update.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import psutil
import torch
from peft.tuners import lora
from torch import Tensor, nn

from .packed import Stack, can_pack


class Lora(NamedTuple):
    """`part` is its layer's place in the stack. `down` [in, rank] and `up` [rank, out] are views of its weights."""

    part: int
    down: Tensor
    up: Tensor
    scale: float


class FusedLinear:
    """Stands in for frozen layers that read one input, with or without LoRAs. It changes no weight."""

    def __init__(self, layers: Sequence[Any], packing: bool) -> None:
        self.layers = layers
        self.stack = Stack([getattr(layer, "base_layer", layer) for layer in layers], packing)
        self.loras: list[Lora] = []
        self._factors: list[Tensor] = []
        self._dropouts: list[nn.Dropout] = []
        for part, layer in enumerate(layers):
            for name in [name for name in getattr(layer, "active_adapters", []) if name in layer.lora_A]:
                a, b, dropout = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.lora_dropout[name]
                self.loras.append(Lora(part, a.detach().T, b.detach().T, layer.scaling[name]))
                self._factors += [a, b]
                self._dropouts += [dropout] if isinstance(dropout, nn.Dropout) else []

    def __call__(self, x: Tensor) -> Tensor:
        if self._dropouts and any(dropout.training for dropout in self._dropouts):
            return torch.cat([type(layer).forward(layer, x) for layer in self.layers], -1)
        adapted = bool(self.loras) and not self.layers[self.loras[0].part].disable_adapters
        rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
        if torch.is_grad_enabled():
            y = _step(self, rows, *(self._factors if adapted else ()))
        else:
            y = self.compute(rows, adapted)[0]
        return y if rows is x else y.view(*x.shape[:-1], -1)

    def compute(self, x: Tensor, adapted: bool) -> tuple[Tensor, list[Tensor]]:
        """The output [n, out], and each LoRA's narrow middle [n, rank]."""
        y, middles = self.stack.forward(x), []
        if adapted:
            parts = self.parts(y)
            for part, down, up, scale in self.loras:
                middles.append(x.mm(down))
                parts[part].addmm_(middles[-1], up, alpha=scale)
        return y, middles

    def parts(self, y: Tensor) -> Sequence[Tensor]:
        return y.split_with_sizes(self.stack.widths, 1) if len(self.layers) > 1 else [y]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: FusedLinear, x: Tensor, *factors: Tensor) -> Tensor:
        y, middles = fused.compute(x, bool(factors))
        ctx.fused = fused
        ctx.save_for_backward(x if factors else None, *middles)
        return y

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Any:
        (x, *middles), wanted, slope = ctx.saved_tensors, ctx.needs_input_grad, slope.contiguous()
        to_x = ctx.fused.stack.backward(slope) if wanted[1] else None
        parts = ctx.fused.parts(slope)
        to_factors: list[Tensor | None] = []
        for index, (middle, (part, down, up, scale)) in enumerate(zip(middles, ctx.fused.loras, strict=False)):
            to_middle = (parts[part] @ up.T).mul_(scale)
            to_factors.append((x.T @ to_middle).T if wanted[2 + 2 * index] else None)
            to_factors.append(parts[part].T @ (middle * scale) if wanted[3 + 2 * index] else None)
            if to_x is not None:
                to_x.addmm_(to_middle, down.T)
        return None, to_x, *to_factors


_step: Callable[..., Tensor] = _Step.apply


def fuse(model: Any) -> list[FusedLinear]:
    """Make the model's frozen linear layers take the fused step. Packed copies are made only if memory is ample."""
    packing = can_pack() and 4 * model.num_parameters() < psutil.virtual_memory().total / 4
    fused = [FusedLinear([layer], packing) for layer in _fusable(model)]
    for one in fused:
        one.layers[0].forward = one
    return fused


def unfuse(fused: Sequence[FusedLinear]) -> None:
    for one in fused:
        del one.layers[0].forward


def joined(fused: Sequence[FusedLinear]) -> FusedLinear:
    """One step for them all. Singly they then serve only gradient checkpointing, so they get no copies of their own."""
    if len(fused) == 1:
        return fused[0]
    whole = FusedLinear([one.layers[0] for one in fused], fused[0].stack.packing)
    for one in fused:
        one.stack.packing = False
    return whole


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
