"""Mixed precision for a LoRA: its weights stay in fp32, and it computes in the precision of its base.

PEFT instead casts each layer's input up to fp32. Those copies are kept for the backward pass, and its products miss
the tensor cores.
"""

from typing import Any

from peft.tuners.lora import LoraLayer
from torch import Tensor, nn


class CastingLinear(nn.Linear):
    """Casts its weights to its input's precision."""

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return nn.functional.linear(input, self.weight.to(input.dtype), bias)


def compute_lora_in_base_precision(model: Any) -> None:
    """Change the LoRAs of linear layers, quantised or not. Variants such as DoRA have arithmetic of their own."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and isinstance(layer.get_base_layer(), nn.Linear) and not layer.lora_variant:
            layer.cast_input_dtype_enabled = False
            for factor in [*layer.lora_A.values(), *layer.lora_B.values()]:
                factor.__class__ = CastingLinear
