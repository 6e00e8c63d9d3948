"""Tree attention by FlexAttention, for long trees on a GPU. It copies no keys, and builds no mask over tokens."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .tree import PrefixTree

BLOCK = 128


class FlexTree:
    """A tree's block mask. A node sees just those that are open when a depth-first walk enters it: its ancestors."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        padding = [0] * (-len(tree) % BLOCK)  # Open at no time, so nothing attends to it.
        enter, leave = (torch.tensor(times + padding, dtype=torch.int32, device=device) for times in tree.walk())
        self._attention = _compiled() if device.type == "cuda" else flex_attention

        def visible(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (enter[key] <= enter[query]) & (enter[query] < leave[key])

        enters, leaves = enter.view(-1, BLOCK), leave.view(-1, BLOCK)
        first, last = enters.amin(1), enters.amax(1)
        some = ((first[None] <= last[:, None]) & (first[:, None] < leaves.amax(1)[None])).tril()
        every = (last[None] <= first[:, None]) & (last[:, None] < leaves.amin(1)[None])
        lists = (*_listed(some & ~every), *_listed(every))
        self.mask = BlockMask.from_kv_blocks(*lists, BLOCK, visible, seq_lengths=(len(tree), len(tree)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Tensors [1, heads, nodes, width] in and out. Autocast can leave them in several precisions."""
        query, key = query.to(value.dtype), key.to(value.dtype)
        out: Tensor = self._attention(query, key, value, block_mask=self.mask, scale=scale, enable_gqa=True)
        return out


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of blocks, how many are set, and their columns before the others."""
    ones = blocks.int()[None, None]
    return ones.sum(-1).int(), ones.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _compiled() -> Any:
    return torch.compile(flex_attention, dynamic=True)
