"""What the proofs of fast paths share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def perturbed(model: Any) -> Iterator[None]:
    """Add noise to each LoRA's B for a while. A new one's is 0, which hides both the LoRA and the gradient of its A.

    It is done in place, because fused layers hold views of the weights, and CUDA graphs their addresses.
    """
    weights = [p.data for name, p in model.named_parameters() if ".lora_B." in name]
    originals, generator = [weight.clone() for weight in weights], torch.Generator().manual_seed(0)
    try:
        for weight in weights:
            weight.add_(torch.randn(weight.shape, generator=generator).to(weight.device), alpha=0.01)
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)
