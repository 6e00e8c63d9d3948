"""Sending values to a device without waiting for it."""

from typing import Any

import torch
from torch import Tensor


def send(values: Any, device: torch.device) -> Tensor:
    """A list or an array as a tensor on `device`. From memory that is not pinned, CUDA would first drain its queue."""
    tensor = torch.as_tensor(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=device.type != "mps")
