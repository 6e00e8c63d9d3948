"""Attention over prefix trees, plugged into stock transformers models through their attention interface."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from ..devices.grouped_heads import for_a_fused_kernel, sdpa
from ..transfer import send
from .chunked import ALIGNMENT
from .stores import Store
from .tree import Block, PrefixTree, blocks_of

IMPLEMENTATION = "grpoctl_prefix_tree"


class WholeTree(Protocol):
    """Attention over all of a tree at once, in place of its blocks."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor: ...


class NewNodes:
    """A tree's nodes from `start` on, as part of one forward pass. The earlier nodes' keys are in `store`."""

    def __init__(self, tree: PrefixTree, start: int = 0, store: Store | None = None, whole: WholeTree | None = None):
        self.tree, self.start, self.store, self.whole = tree, start, store, whole
        self.branches, self.size = tree.take_branches(), len(tree) - start
        self._calls = itertools.count()
        self._blocks: list[tuple[int, slice | Tensor, Tensor | None]] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> list[Tensor]:
        """Tensors [1, heads, nodes, width] in, one [1, queries, heads, width] for each block out."""
        if self.whole:
            return [self.whole.attend(query, key, value, scale).transpose(1, 2)]
        if self.store is not None:
            call = next(self._calls)  # Not the layer's index: some layers attend twice, and some are run again.
            key = self.store.append((call, "key"), self.start, key)
            value = self.store.append((call, "value"), self.start, value)
        heads, key_heads = query.shape[1], key.shape[1]
        self._blocks = self._blocks or [_to_device(b, heads // key_heads, value) for b in blocks_of(self.branches)]
        outputs = []
        for q, (_, keys, bias) in zip(_split(query, [size for size, *_ in self._blocks]), self._blocks, strict=True):
            k, v = (t[:, :, keys] if isinstance(keys, slice) else t.index_select(2, keys) for t in (key, value))
            if bias is None:
                k, v = for_a_fused_kernel(q, k, v)
                out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
            else:
                # The query heads that share a key head become more rows, so its keys are read once and never copied.
                out = scaled_dot_product_attention(q.reshape(1, key_heads, -1, q.shape[-1]), k, v, bias, scale=scale)
                out = out.reshape(1, heads, -1, out.shape[-1])
            outputs.append(out.transpose(1, 2))
        return outputs


def _split(tensor: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return tensor.split(sizes, dim=2) if len(sizes) > 1 else [tensor]


def _to_device(block: Block, repeats: int, like: Tensor) -> tuple[int, slice | Tensor, Tensor | None]:
    keys = block.keys if isinstance(block.keys, slice) else send(block.keys, like.device)
    if block.mask is None:
        return block.queries, keys, None
    mask, width = send(block.mask, like.device).contiguous(), block.mask.shape[1]
    bias = like.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf).repeat(repeats, 1)
    return block.queries, keys, bias if like.is_cpu else pad(bias, (0, -width % ALIGNMENT))[:, :width]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    new_nodes: Sequence[NewNodes] | None = None,
    **kwargs: Any,
) -> Any:
    if new_nodes is None:
        return sdpa(module, query, key, value, attention_mask, **kwargs)
    sizes = [new.size for new in new_nodes]
    outputs = []
    for new, q, k, v in zip(new_nodes, _split(query, sizes), _split(key, sizes), _split(value, sizes), strict=True):
        outputs += new.attend(q, k, v, kwargs.get("scaling"))
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
