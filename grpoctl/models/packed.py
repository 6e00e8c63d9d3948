"""A frozen fp32 matrix in half the bytes, with nothing lost. Decoding on a CPU is bound by reading the weights.

Published weights are bf16, whose 8 significant bits fit fp16's 11 once they are scaled into its range. FBGEMM widens
them as it reads, and multiplies and adds in fp32.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

MOST_STRAYS = 1e-4


@dataclass(frozen=True)
class Packed:
    """The matrix is `scale` times the sum of `halves` and of `strays`: the few entries too small for fp16 to hold."""

    halves: Any
    scale: float
    strays: tuple[Tensor, Tensor, Tensor] | None

    def unscaled(self, x: Tensor) -> Tensor:
        """x [n, in] -> [n, out], to be multiplied by `scale`."""
        y: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(x, self.halves)
        if self.strays:
            rows, columns, values = self.strays
            y.index_add_(1, rows, x[:, columns] * values)
        return y


def can_pack() -> bool:
    return (
        torch.backends.quantized.engine in ("x86", "fbgemm")
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and hasattr(torch.ops.quantized, "linear_prepack_fp16")
    )


@torch.no_grad()
def pack(weight: Tensor, bias: Tensor | None) -> Packed | None:
    """None where the weights have more bits than fp16 holds."""
    largest = float(torch.linalg.vector_norm(weight, math.inf))
    if not 2**-30 < largest < 2**30:
        return None
    scale = 2.0 ** (math.frexp(largest)[1] - 15)
    scaled = weight / scale
    rounded = scaled.half().float()
    differs = scaled != rounded
    if differs.count_nonzero() > MOST_STRAYS * weight.numel():
        return None
    rows, columns = differs.nonzero(as_tuple=True)
    strays = (rows, columns, scaled[rows, columns] - rounded[rows, columns]) if len(rows) else None
    halves = torch.ops.quantized.linear_prepack_fp16(rounded, None if bias is None else bias / scale)
    return Packed(halves, scale, strays)
