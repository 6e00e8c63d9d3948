"""Caches that keep a tree's keys and values between forward passes: tensors [..., nodes, width], by name."""

from typing import Protocol

import torch
from torch import Tensor

from .states import States


class Store(Protocol):
    states: States

    def append(self, name: object, start: int, new: Tensor) -> Tensor:
        """Take the nodes from `start` on, and give all nodes. More may follow them, which mean nothing."""


class NodeStore:
    """The KV cache for sampling one tree."""

    def __init__(self) -> None:
        self.tensors: dict[object, Tensor] = {}
        self.states = States()

    def append(self, name: object, start: int, new: Tensor) -> Tensor:
        stop = start + new.shape[-2]
        kept = self.tensors.get(name)
        if kept is None or kept.shape[-2] < stop:
            room = stop if new.is_cpu else stop // 8  # On a CPU copying is slow, and pages cost only once written.
            grown = new.new_empty((*new.shape[:-2], stop + room + 128, new.shape[-1]))
            if kept is not None:
                grown[..., :start, :] = kept[..., :start, :]
            kept = self.tensors[name] = grown
        kept[..., start:stop, :] = new
        return kept


class PrefixStore:
    """Keeps the keys, values and states of a prefix that micro-batches share. Their backward passes end there."""

    def __init__(self) -> None:
        self.states = States()
        self._kept: dict[object, Tensor] = {}
        self._cuts: list[tuple[Tensor, Tensor]] = []

    def append(self, name: object, start: int, new: Tensor) -> Tensor:
        if start:
            return torch.cat([self._kept[name], new], -2)
        new = new.contiguous()
        self._kept[name] = self.cut(new)
        return new

    def cut(self, computed: Tensor) -> Tensor:
        """The same values, where a gradient waits for `backward`."""
        self._cuts.append((computed, leaf := computed.detach().requires_grad_(computed.requires_grad)))
        return leaf

    def backward(self) -> None:
        """Take the gradient that those passes have accumulated back through the prefix."""
        pairs, self._cuts, self._kept = [pair for pair in self._cuts if pair[1].grad is not None], [], {}
        if pairs:
            torch.autograd.backward([computed for computed, _ in pairs], [leaf.grad for _, leaf in pairs])
