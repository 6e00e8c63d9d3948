"""Tree attention a chunk of nodes at a time, for long trees on a GPU that has no FlexAttention.

Each chunk's keys and mask are made again in the backward pass, so the memory that is kept grows only with the nodes.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from ..transfer import send
from .tree import PrefixTree

CHUNK = 512
ALIGNMENT = 16  # SDPA's memory-efficient kernel copies a mask whose rows are not a multiple of this.


class Chunk(NamedTuple):
    """When a depth-first walk enters each of some nodes, and the nodes that they see with the times these are open."""

    times: Tensor
    keys: Tensor
    enter: Tensor
    leave: Tensor


class ChunkedTree:
    """A node sees just those that are open when a depth-first walk enters it: its ancestors."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        enter, leave = map(np.array, tree.walk())
        self._chunks = []
        for start in range(0, len(tree), CHUNK):
            times = enter[start : start + CHUNK]
            keys = np.flatnonzero(np.less(*np.sort(times).searchsorted([enter, leave])))
            padding = (0, -len(keys) % ALIGNMENT)  # Open at no time.
            seen = np.pad([keys, enter[keys], leave[keys]], ((0, 0), padding))
            self._chunks.append(Chunk(send(times, device), *send(seen, device)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Tensors [1, heads, nodes, width] in and out."""
        outputs = [
            checkpoint(_attend, queries, key, value, chunk, scale, use_reentrant=False, preserve_rng_state=False)
            for queries, chunk in zip(query.split(CHUNK, 2), self._chunks, strict=True)
        ]
        return torch.cat(outputs, 1).transpose(1, 2)


def _attend(query: Tensor, key: Tensor, value: Tensor, chunk: Chunk, scale: float | None) -> Tensor:
    """Gives [1, nodes, heads, width]. The query heads that share a key head become more rows."""
    heads, key_heads = query.shape[1], key.shape[1]
    times = chunk.times.repeat(heads // key_heads)[:, None]
    out = scaled_dot_product_attention(
        query.reshape(1, key_heads, -1, query.shape[-1]),
        key.index_select(2, chunk.keys),
        value.index_select(2, chunk.keys),
        (chunk.enter <= times) & (times < chunk.leave),
        scale=scale,
    )
    return out.reshape(1, heads, -1, out.shape[-1]).transpose(1, 2)
