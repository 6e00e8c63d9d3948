"""Decoding by the network's ordinary forward pass, with a store for each tree."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..network import Network
from ..prefix.attention import NewNodes
from ..prefix.stores import NodeStore, Store

HIDDEN = "hidden"


class Decoder(Protocol):
    """Computes the nodes of trees, and keeps their keys, values and last hidden states."""

    def store(self) -> Store:
        """The cache of one more tree, which is held until nothing refers to it."""

    def grow(self, new_nodes: Sequence[NewNodes]) -> None: ...

    def hidden(self, nodes: Sequence[tuple[Any, int]]) -> Tensor:
        """The hidden states [nodes, width] of these nodes of these stores."""

    def clear(self, expect_as_much: bool) -> None:
        """Free all memory. No store that was given out may be used again."""


class PlainDecoder:
    def __init__(self, network: Network) -> None:
        self._network = network

    def store(self) -> NodeStore:
        return NodeStore()

    def grow(self, new_nodes: Sequence[NewNodes]) -> None:
        if not new_nodes:
            return
        states = self._network.grow(new_nodes).split([new.size for new in new_nodes])
        for new, hidden in zip(new_nodes, states, strict=True):
            assert new.store is not None
            new.store.append(HIDDEN, new.start, hidden)

    def hidden(self, nodes: Sequence[tuple[NodeStore, int]]) -> Tensor:
        return torch.stack([store.tensors[HIDDEN][node] for store, node in nodes])

    def clear(self, expect_as_much: bool) -> None:
        """Each store holds its own memory."""
