"""The lean pass's attention: torch's flash kernel for CPUs, a few queries at a time.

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

from ..prefix.tree import Branch, block_of, merged

PIECE = 64


@dataclass(frozen=True)
class Span:
    """Some nodes' keys, and the pieces that attend to them: a number of rows, and its bias over the first keys."""

    keys: slice | Tensor
    pieces: list[tuple[int, Tensor]]

    def of(self, pairs: Tensor) -> Tensor:
        return pairs[:, :, self.keys] if isinstance(self.keys, slice) else pairs.index_select(2, self.keys)


class Plan:
    """A row is a node's query head. The `repeats` heads that share a key head are rows of one head."""

    def __init__(self, branches: Sequence[Branch], repeats: int) -> None:
        self._repeats, self.spans = repeats, []
        runs = merged(branches, PIECE)
        alone = [run[0] for run in runs if len(run) == 1]
        longest = max((len(one.ancestors) + one.stop - one.start for one in alone), default=0)
        tallest = min(2 * PIECE, max((one.stop - one.start for one in alone), default=0))
        causal = self._bias(np.tri(tallest, longest, longest - tallest, dtype=bool))  # Pieces take its lower right.
        for run in runs:
            if len(run) > 1:
                block = block_of(run)
                assert block.mask is not None
                keys, pieces = block.keys, [(block.queries * repeats, self._bias(block.mask))]
            else:
                above, size = run[0].ancestors, run[0].stop - run[0].start
                keys = np.concatenate([above, np.arange(run[0].start, run[0].stop)])
                count = max(1, size // PIECE)
                ends = pairwise(size * index // count for index in range(count + 1))
                pieces = [((b - a) * repeats, causal[(a - b) * repeats :, -len(above) - b :]) for a, b in ends]
                keys = slice(int(keys[0]), run[0].stop) if keys[0] + len(keys) == run[0].stop else keys
            self.spans.append(Span(keys if isinstance(keys, slice) else torch.from_numpy(keys), pieces))
        self.sizes = [rows for span in self.spans for rows, _ in span.pieces]

    def _bias(self, mask: Any) -> Tensor:
        return torch.from_numpy(np.where(mask, np.float32(0), np.float32(-np.inf)).repeat(self._repeats, 0))

    def attend(self, queries: Tensor, pairs: Tensor, scale: float) -> Tensor:
        """queries [1, heads, rows, width], and pairs [1, key heads then value heads, nodes, width]."""
        if torch.is_grad_enabled():
            return _attended(self, queries, pairs, scale)
        return self.forward(queries, pairs, scale)[0]

    def forward(self, queries: Tensor, pairs: Tensor, scale: float) -> tuple[Tensor, list[Tensor]]:
        """The output, shaped as the queries, and each piece's log-sum-exp."""
        parts, outputs, sums = iter(self.split(queries)), [], []
        for span in self.spans:
            own = span.of(pairs)
            for _, bias in span.pieces:
                output, total = _flash(next(parts), *_first(own, bias), attn_mask=bias, scale=scale)
                outputs.append(output)
                sums.append(total)
        return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0], sums

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.split_with_sizes(self.sizes, 2) if len(self.sizes) > 1 else [rows]


def _first(pairs: Tensor, bias: Tensor) -> Sequence[Tensor]:
    """The keys and the values that the bias is for."""
    return (pairs if pairs.shape[2] == bias.shape[1] else pairs[:, :, : bias.shape[1]]).chunk(2, 1)


class _Attended(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, queries: Tensor, pairs: Tensor, scale: float) -> Tensor:
        output, sums = plan.forward(queries, pairs, scale)
        ctx.plan, ctx.scale = plan, scale
        ctx.save_for_backward(queries, pairs, output, *sums)
        return output

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Any:
        queries, pairs, output, *sums = ctx.saved_tensors
        parts = zip(*map(ctx.plan.split, (slope, queries, output)), sums, strict=True)
        to_queries, to_pairs = [], pairs.new_zeros(pairs.shape)
        for span in ctx.plan.spans:
            own, gathered = span.of(pairs), isinstance(span.keys, Tensor)
            to_own = torch.zeros_like(own) if gathered else span.of(to_pairs)
            for _, bias in span.pieces:
                down, query, *results = next(parts)
                to_query, *to_pair = _flash_backward(
                    down, query, *_first(own, bias), *results, 0.0, False, attn_mask=bias, scale=ctx.scale
                )
                to_queries.append(to_query)
                for total, more in zip(_first(to_own, bias), to_pair, strict=True):
                    total.add_(more)
            if gathered:
                to_pairs.index_add_(2, span.keys, to_own)
        return None, torch.cat(to_queries, 2), to_pairs, None


def _flash(*arguments: Any, **options: Any) -> Any:
    return torch._scaled_dot_product_flash_attention_for_cpu(*arguments, **options)


def _flash_backward(*arguments: Any, **options: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(*arguments, **options)


_attended: Callable[..., Tensor] = _Attended.apply
