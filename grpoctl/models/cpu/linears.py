"""Faster linear layers on a CPU: frozen matrices and their LoRAs as one step, forward and backward.

PEFT makes three more passes over each layer's output, which cost about a fifth of an update.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import psutil
import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..prefix.recurrent import TreeMixer
from .packed import can_pack, stack_of


class Lora(NamedTuple):
    """One LoRA, on layer number `part`. `down` [in, rank] and `up` [rank, out] are views of its weights."""

    part: int
    down: Tensor
    up: Tensor
    scale: float


class FusedLinear:
    """Stands in for frozen layers that read one input, with or without LoRAs. It changes no weight."""

    def __init__(self, layers: Sequence[Any], packing: bool) -> None:
        self.layers = layers
        self.stack = stack_of([getattr(layer, "base_layer", layer) for layer in layers], packing)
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
        if is_dynamo_compiling() or (self._dropouts and any(dropout.training for dropout in self._dropouts)):
            return torch.cat([type(layer).forward(layer, x) for layer in self.layers], -1)
        adapted = bool(self.loras) and not self.layers[self.loras[0].part].disable_adapters
        rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
        if torch.is_grad_enabled():
            y = _linear_with_grad(self, rows, *(self._factors if adapted else ()))
        else:
            y = self.compute(rows, adapted)[0]
        return y if rows is x else y.view(*x.shape[:-1], -1)

    def compute(self, x: Tensor, adapted: bool) -> tuple[Tensor, list[Tensor]]:
        """The output [n, out], and each LoRA's projection of `x` [n, rank]."""
        y, projections = self.stack.forward(x), []
        if adapted:
            parts = self.parts(y)
            for part, down, up, scale in self.loras:
                projections.append(x.mm(down))
                parts[part].addmm_(projections[-1], up, alpha=scale)
        return y, projections

    def parts(self, y: Tensor) -> Sequence[Tensor]:
        return y.split_with_sizes(self.stack.widths, 1) if len(self.layers) > 1 else [y]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: FusedLinear, x: Tensor, *factors: Tensor) -> Tensor:
        y, projections = fused.compute(x, bool(factors))
        ctx.fused = fused
        ctx.save_for_backward(x if factors else None, *projections)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, *projections), wanted, grad = ctx.saved_tensors, ctx.needs_input_grad, grad.contiguous()
        grad_x = ctx.fused.stack.backward(grad) if wanted[1] else None
        parts = ctx.fused.parts(grad)
        grad_factors: list[Tensor | None] = []
        for index, (projection, (part, down, up, scale)) in enumerate(zip(projections, ctx.fused.loras, strict=False)):
            grad_projection = (parts[part] @ up.T).mul_(scale)
            grad_factors.append((x.T @ grad_projection).T if wanted[2 + 2 * index] else None)
            grad_factors.append(parts[part].T @ (projection * scale) if wanted[3 + 2 * index] else None)
            if grad_x is not None:
                grad_x.addmm_(grad_projection, down.T)
        return None, grad_x, *grad_factors


_linear_with_grad: Callable[..., Tensor] = _Linear.apply


def fuse(model: Any) -> None:
    """Make the model's frozen linear layers take the fused step. Packed copies are made only if memory is ample."""
    packing = can_pack() and 4 * model.num_parameters() < psutil.virtual_memory().total / 4
    for layer in list(_fusable(model)):
        layer.forward = FusedLinear([layer], packing)


def fused_layers(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer.forward, FusedLinear)]


def unfuse(model: Any) -> None:
    for layer in fused_layers(model):
        del layer.forward


def concatenated(layers: Sequence[Any]) -> FusedLinear | None:
    """One step for layers that read the same input. None unless each is fused."""
    if not all(isinstance(layer.forward, FusedLinear) for layer in layers):
        return None
    first: FusedLinear = layers[0].forward
    return FusedLinear(layers, first.stack.packing) if len(layers) > 1 else first


def _fusable(module: nn.Module) -> Iterator[Any]:
    for child in module.children():
        if "forward" in child.__dict__ and not isinstance(child.forward, TreeMixer):  # Someone else's hook.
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
