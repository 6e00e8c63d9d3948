"""Tree attention a chunk of nodes at a time, for long trees on a GPU where FlexAttention is not used.

Each chunk's keys and mask are made again in the backward pass, so the memory that is kept grows only with the nodes.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..transfer import send
from .scoring import Scoring, attend_masked
from .tree import PrefixTree

CHUNK = 512
ALIGNMENT = 16  # SDPA's memory-efficient kernel copies a mask whose rows are not a multiple of this.


class Chunk(NamedTuple):
    """When a depth-first walk enters each of some nodes, and the nodes that they see with the times these are open."""

    depths: Tensor
    times: Tensor
    keys: Tensor
    key_depths: Tensor
    enter: Tensor
    leave: Tensor


class ChunkedTree:
    """A node sees just those that are open when a depth-first walk enters it: its ancestors."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._nodes, self._device = np.array([tree.depths, *tree.walk()]), device
        self._chunks: dict[int | None, list[Chunk]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Tensors [1, heads, nodes, width] in and out."""
        if (window := scoring.window) not in self._chunks:
            self._chunks[window] = [self._chunk(start, window) for start in range(0, query.shape[2], CHUNK)]
        outputs = [
            checkpoint(_attend, queries, key, value, chunk, scoring, use_reentrant=False, preserve_rng_state=False)
            for queries, chunk in zip(query.split(CHUNK, 2), self._chunks[window], strict=True)
        ]
        return torch.cat(outputs, 1).transpose(1, 2)

    def _chunk(self, start: int, window: int | None) -> Chunk:
        depths, times = self._nodes[:2, start : start + CHUNK]
        seen = np.less(*np.sort(times).searchsorted(self._nodes[1:]))
        keys = np.flatnonzero(seen & (self._nodes[0] > depths.min() - window) if window else seen)
        padding = (0, -len(keys) % ALIGNMENT)  # Open at no time.
        padded = np.pad([keys, *self._nodes[:, keys]], ((0, 0), padding))
        return Chunk(send(depths, self._device), send(times, self._device), *send(padded, self._device))


def _attend(query: Tensor, key: Tensor, value: Tensor, chunk: Chunk, scoring: Scoring) -> Tensor:
    """Gives [1, nodes, heads, width]."""
    repeats = query.shape[1] // key.shape[1]
    times = chunk.times.repeat(repeats)[:, None]
    mask = (chunk.enter <= times) & (times < chunk.leave)
    if scoring.window:
        mask &= chunk.depths.repeat(repeats)[:, None] - scoring.window < chunk.key_depths
    key, value = key.index_select(2, chunk.keys), value.index_select(2, chunk.keys)
    return attend_masked(query, key, value, mask, scoring).transpose(1, 2)
