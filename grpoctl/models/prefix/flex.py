"""Tree attention by FlexAttention, for long trees on a GPU. It copies no keys, and builds no mask over tokens."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ..transfer import send
from .chunked import ChunkedTree
from .scoring import Scoring
from .tree import PrefixTree

BLOCK = 128


class FlexTree:
    """A tree's block mask. A node sees just those that are open when a depth-first walk enters it: its ancestors.

    Layers with a window, a soft cap or sinks go by chunks.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        padding = [0] * (-len(tree) % BLOCK)  # Open at no time, so nothing attends to it.
        enter, leave = (send(times + padding, device).int() for times in tree.walk())
        self.chunked = ChunkedTree(tree, device)
        self._attention = _compiled() if device.type == "cuda" else flex_attention

        def visible(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (enter[key] <= enter[query]) & (enter[query] < leave[key])

        enters, leaves = enter.view(-1, BLOCK), leave.view(-1, BLOCK)
        first, last = enters.amin(1), enters.amax(1)
        some = ((first[None] <= last[:, None]) & (first[:, None] < leaves.amax(1)[None])).tril()
        every = (last[None] <= first[:, None]) & (last[:, None] < leaves.amin(1)[None])
        lists = (*_listed(some & ~every), *_listed(every))
        self.mask = BlockMask.from_kv_blocks(*lists, BLOCK, visible, seq_lengths=(len(tree), len(tree)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Tensors [1, heads, nodes, width] in and out. Autocast can leave them in several precisions."""
        if not _takes(scoring):
            return self.chunked.attend(query, key, value, scoring)
        query, key, scale = query.to(value.dtype), key.to(value.dtype), scoring.scale
        out: Tensor = self._attention(query, key, value, block_mask=self.mask, scale=scale, enable_gqa=True)
        return out


class FlexProof:
    """Attends by chunks, and compares FlexAttention with that, forward and backward, on each shape that it is given.

    The pass goes on whatever happens, since under FSDP2 the other processes are in it too.
    """

    def __init__(self, tree: PrefixTree, device: torch.device, agree: Callable[[Tensor, Tensor], bool]) -> None:
        self._flex, self._agree = FlexTree(tree, device), agree
        self._plain = self._flex.chunked
        self._shapes: set[object] = set()
        self.obstacle: str | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        shapes = query.shape, key.shape, value.shape
        if not self.obstacle and _takes(scoring) and shapes not in self._shapes:
            self._shapes.add(shapes)
            try:
                ours, plain = (_both_passes(tree, (query, key, value), scoring) for tree in (self._flex, self._plain))
                self.obstacle = None if all(map(self._agree, ours, plain)) else "it did not match the plain attention"
            except Exception as error:  # It needs a compiler, and has limits on heads and devices.
                self.obstacle = failure(error)
        return self._plain.attend(query, key, value, scoring)


def _takes(scoring: Scoring) -> bool:
    return scoring.fused and not scoring.window


def failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"it failed ({type(error).__name__}: {first_line[:200]})"


@torch.enable_grad()
def _both_passes(tree: FlexTree | ChunkedTree, like: tuple[Tensor, ...], scoring: Scoring) -> list[Tensor]:
    """The output and the gradients, on noise: a real layer's attention can be so sharp that rounding decides them."""
    generator = torch.Generator().manual_seed(0)

    def noise(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor).copy_(torch.randn(tensor.shape, generator=generator))

    query, key, value = (noise(tensor).requires_grad_() for tensor in like)
    out = tree.attend(query, key, value, scoring)
    return [out.detach(), *torch.autograd.grad(out, (query, key, value), noise(out))]


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of blocks, how many are set, and their columns before the others."""
    ones = blocks.int()[None, None]
    return ones.sum(-1).int(), ones.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _compiled() -> Any:
    # Without `fullgraph`, too many recompilations would end in the uncompiled form, which holds every score.
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
