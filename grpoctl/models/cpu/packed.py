"""Products with frozen fp32 matrices on a CPU, from a copy in half the bytes that loses nothing.

Published weights are bf16, whose 8 significant bits fit fp16's 11 once they are scaled into its range. FBGEMM widens
them as it reads, and multiplies and adds in fp32. Decoding is bound by reading the weights, so it gains most. With many
rows this is a fifth faster than torch's own product on AMD's processors, and as fast on Intel's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

MAX_RESIDUAL_SHARE = 1e-4


@dataclass(frozen=True)
class Packed:
    """The matrix is `scale` matmul the sum of `fp16` and of `residuals`: the few entries too small for fp16 to hold."""

    fp16: Any
    scale: Tensor
    widens: bool
    residuals: tuple[Tensor, Tensor, Tensor] | None

    def matmul(self, x: Tensor) -> Tensor:
        """x [n, in] -> [n, out]. The scale is a power of 2, so it rounds nothing on whichever side is narrower."""
        x = x * self.scale if self.widens else x
        y: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(x, self.fp16)
        if self.residuals:
            rows, columns, values = self.residuals
            y.index_add_(1, rows, x[:, columns] * values)
        return y if self.widens else y.mul_(self.scale)


class Stack:
    """Frozen layers that read one input, as one whose outputs lie side by side. Each copy is made on first use."""

    def __init__(self, layers: Sequence[nn.Linear], packing: bool) -> None:
        self._weights: list[Tensor] = [layer.weight for layer in layers]
        self.widths, self.packing = [layer.out_features for layer in layers], packing
        biases: list[Tensor] = [torch.zeros(one.out_features) if one.bias is None else one.bias for one in layers]
        self._bias = torch.cat(biases) if any(layer.bias is not None for layer in layers) else None

    def __deepcopy__(self, _: object) -> "Stack":
        return self  # It is frozen, so a copy of the model shares it, with its packed weights.

    @cached_property
    def packed(self) -> Packed | None:
        return pack(torch.cat(self._weights)) if self.packing else None

    @cached_property
    def transposed(self) -> Packed | None:
        """The backward pass's copy. That pass always has many rows, so on Intel's processors it would gain nothing."""
        return pack(torch.cat(self._weights).T.contiguous()) if self.packed and not _on_intel() else None

    def forward(self, x: Tensor) -> Tensor:
        """[n, in] -> [n, out]"""
        if self.packed:
            y = self.packed.matmul(x)
        else:
            y = x.new_empty(len(x), sum(self.widths))
            for part, weight in zip(y.split(self.widths, 1), self._weights, strict=True):
                torch.mm(x, weight.T, out=part)
        return y if self._bias is None else y.add_(self._bias)

    def backward(self, grad: Tensor) -> Tensor:
        """[n, out] -> [n, in]"""
        if self.transposed:
            return self.transposed.matmul(grad)
        parts = grad.split(self.widths, 1)
        total: Tensor = parts[0] @ self._weights[0]
        for part, weight in zip(parts[1:], self._weights[1:], strict=True):
            total.addmm_(part, weight)
        return total


_stacks: WeakValueDictionary[tuple[int, ...], Stack] = WeakValueDictionary()


def stack_of(layers: Sequence[nn.Linear], packing: bool) -> Stack:
    """The one stack of these weights, so that two adapters on one base also share its packed copy."""
    return _stacks.setdefault(tuple(id(layer.weight) for layer in layers), Stack(layers, packing))


def can_pack() -> bool:
    return (
        torch.backends.quantized.engine in ("x86", "fbgemm")
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and hasattr(torch.ops.quantized, "linear_prepack_fp16")
    )


def _on_intel() -> bool:
    return hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


@torch.no_grad()
def pack(weight: Tensor) -> Packed | None:
    """Copy a matrix into fp16. None where it has more bits than fp16 holds."""
    least, most = weight.aminmax()
    largest = max(-float(least), float(most))
    if not 2**-30 < largest < 2**30:
        return None
    scale = 2.0 ** (math.frexp(largest)[1] - 15)
    scaled = weight / scale
    rounded = scaled.half().float()
    lost = scaled.sub_(rounded)
    if (count := int(lost.count_nonzero())) > MAX_RESIDUAL_SHARE * weight.numel():
        return None
    residuals = None
    if count:
        rows, columns = lost.nonzero(as_tuple=True)
        residuals = rows, columns, lost[rows, columns]
    fp16 = torch.ops.quantized.linear_prepack_fp16(rounded, None)
    return Packed(fp16, torch.tensor(scale), weight.shape[0] > weight.shape[1], residuals)
