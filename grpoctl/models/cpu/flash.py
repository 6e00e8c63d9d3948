"""Tree attention for `LlamaForward`, by torch's flash kernel for CPUs, a few queries at a time.

That kernel skips nothing within 512 keys, so small pieces waste least. One backward step for all the pieces lets it
gather a branch's keys again, and not keep them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..prefix.attention import NewNodes
from ..prefix.tree import Branch, block_of, merged

PIECE = 64


@dataclass(frozen=True)
class Span:
    """Some nodes' keys, and the pieces that attend to them: a number of rows, and its bias over the first keys."""

    keys: slice | Tensor
    pieces: list[tuple[int, Tensor]]

    def of(self, kv: Tensor) -> Tensor:
        return kv[:, :, self.keys] if isinstance(self.keys, slice) else kv.index_select(2, self.keys)


class FlashAttention:
    """Attends from one tree's new nodes. A row is a node's query head, and those that share a key head lie together."""

    def __init__(self, branches: Sequence[Branch], heads: int, key_heads: int, scale: float) -> None:
        self._heads, self._key_heads, self.scale, self.spans = heads, key_heads, scale, []
        runs, repeats = merged(branches, PIECE), heads // key_heads
        alone = [run[0] for run in runs if len(run) == 1]
        longest = max((len(one.ancestors) + one.stop - one.start for one in alone), default=0)
        tallest = min(2 * PIECE, max((one.stop - one.start for one in alone), default=0))
        causal = _bias(np.tri(tallest, longest, longest - tallest, dtype=bool), repeats)  # Pieces take its lower right.
        for run in runs:
            if len(run) > 1:
                block = block_of(run)
                assert block.mask is not None
                keys, pieces = block.keys, [(block.queries * repeats, _bias(block.mask, repeats))]
            else:
                above, size = run[0].ancestors, run[0].stop - run[0].start
                keys = np.concatenate([above, np.arange(run[0].start, run[0].stop)])
                count = max(1, size // PIECE)
                ends = pairwise(size * index // count for index in range(count + 1))
                pieces = [((b - a) * repeats, causal[(a - b) * repeats :, -len(above) - b :]) for a, b in ends]
                keys = slice(int(keys[0]), run[0].stop) if keys[0] + len(keys) == run[0].stop else keys
            self.spans.append(Span(keys if isinstance(keys, slice) else torch.from_numpy(keys), pieces))
        self.sizes = [rows for span in self.spans for rows, _ in span.pieces]

    def __call__(self, new: NewNodes, heads: Tensor, layer: int) -> Tensor:
        """The query, key and value heads [nodes, all their widths] give [nodes, the query heads' widths]."""
        shared = self._key_heads  # `new` is not kept: its store holds the autograd graph, which holds this object.
        heads = heads.view(1, new.size, self._heads + 2 * shared, -1)
        queries, kv = heads.split_with_sizes([self._heads, 2 * shared], 2)
        kv = kv.transpose(1, 2)
        kv = kv.contiguous() if new.store is None else new.store.append(layer, new.start, kv)
        rows = queries.view(new.size, shared, -1).transpose(0, 1).reshape(1, shared, -1, heads.shape[-1])
        output = _attend_with_grad(self, rows, kv) if torch.is_grad_enabled() else self.forward(rows, kv)[0]
        return output.reshape(shared, new.size, -1).transpose(0, 1).reshape(new.size, -1)

    def forward(self, queries: Tensor, kv: Tensor) -> tuple[Tensor, list[Tensor]]:
        """queries [1, heads, rows, width] and kv [1, 2 * heads, nodes, width] give the output and the log-sum-exps."""
        flash: Any = torch._scaled_dot_product_flash_attention_for_cpu
        parts, outputs, sums = iter(self.split(queries)), [], []
        for span in self.spans:
            own = span.of(kv)
            for _, bias in span.pieces:
                output, total = flash(next(parts), *_keys_and_values(own, bias), attn_mask=bias, scale=self.scale)
                outputs.append(output)
                sums.append(total)
        return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0], sums

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.split_with_sizes(self.sizes, 2) if len(self.sizes) > 1 else [rows]


def _bias(mask: Any, repeats: int) -> Tensor:
    return torch.from_numpy(np.where(mask, np.float32(0), np.float32(-np.inf)).repeat(repeats, 0))


def _keys_and_values(kv: Tensor, bias: Tensor) -> Sequence[Tensor]:
    """The keys and the values that the bias is for."""
    return (kv if kv.shape[2] == bias.shape[1] else kv[:, :, : bias.shape[1]]).chunk(2, 1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: FlashAttention, queries: Tensor, kv: Tensor) -> Tensor:
        output, sums = attention.forward(queries, kv)
        ctx.attention = attention
        ctx.save_for_backward(queries, kv, output, *sums)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (queries, kv, output, *sums), scale = ctx.saved_tensors, ctx.attention.scale
        flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        parts = zip(*map(ctx.attention.split, (grad, queries, output)), sums, strict=True)
        grad_queries, grad_kv = [], kv.new_zeros(kv.shape)
        for span in ctx.attention.spans:
            own, gathered = span.of(kv), isinstance(span.keys, Tensor)
            grad_own = torch.zeros_like(own) if gathered else span.of(grad_kv)
            for _, bias in span.pieces:
                grad_piece, query, *results = next(parts)
                grad_query, *grad_pair = flash_backward(
                    grad_piece, query, *_keys_and_values(own, bias), *results, 0.0, False, attn_mask=bias, scale=scale
                )
                grad_queries.append(grad_query)
                for total, more in zip(_keys_and_values(grad_own, bias), grad_pair, strict=True):
                    total.add_(more)
            if gathered:
                grad_kv.index_add_(2, span.keys, grad_own)
        return None, torch.cat(grad_queries, 2), grad_kv


_attend_with_grad: Callable[..., Tensor] = _Attention.apply
