"""What a tree keeps of its nodes between forward passes: tensors [..., nodes, width], by name."""

from typing import Protocol

import torch
from torch import Tensor


class Store(Protocol):
    def append(self, name: object, start: int, new: Tensor) -> Tensor:
        """Take the nodes from `start` on, and give all nodes. More may follow them, which mean nothing."""


class NodeStore:
    """For sampling. Its tensors grow by doubling."""

    def __init__(self) -> None:
        self.tensors: dict[object, Tensor] = {}

    def append(self, name: object, start: int, new: Tensor) -> Tensor:
        stop = start + new.shape[-2]
        kept = self.tensors.get(name)
        if kept is None or kept.shape[-2] < stop:
            grown = new.new_empty((*new.shape[:-2], 2 * stop + 128, new.shape[-1]))
            if kept is not None:
                grown[..., :start, :] = kept[..., :start, :]
            kept = self.tensors[name] = grown
        kept[..., start:stop, :] = new
        return kept


class StemStore:
    """For a prompt that several micro-batches go on from. Their backward passes end at its keys and values."""

    def __init__(self) -> None:
        self._kept: dict[object, tuple[Tensor, Tensor]] = {}

    def append(self, name: object, start: int, new: Tensor) -> Tensor:
        if start:
            return torch.cat([self._kept[name][1], new], -2)
        new = new.contiguous()
        self._kept[name] = new, new.detach().requires_grad_(new.requires_grad)
        return new

    def backward(self) -> None:
        """Carry the sum of those passes on through the prompt."""
        reached = [(made, end.grad) for made, end in self._kept.values() if end.grad is not None]
        self._kept = {}
        if reached:
            torch.autograd.backward([made for made, _ in reached], [slope for _, slope in reached])
