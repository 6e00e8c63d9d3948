"""Attention over prefix trees, plugged into stock transformers models through their attention interface."""

import itertools
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask, sdpa_mask

from ..devices.grouped_heads import for_a_fused_kernel, sdpa
from ..transfer import send
from .chunked import ALIGNMENT
from .scoring import Scoring, attend_masked
from .stores import Store
from .tree import Block, PrefixTree, blocks_of

# Ours for each of transformers' own, which passes without trees still take. SDPA has no soft cap and no sinks.
IMPLEMENTATIONS = {"sdpa": "grpoctl_prefix_tree", "eager": "grpoctl_prefix_tree_or_eager"}

DeviceBlock = tuple[int, slice | Tensor, Tensor | None]


class WholeTree(Protocol):
    """Attention over all of a tree at once, in place of its blocks."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor: ...


class NewNodes:
    """A tree's nodes from `start` on, as part of one forward pass. The earlier nodes' keys are in `store`."""

    def __init__(self, tree: PrefixTree, start: int = 0, store: Store | None = None, whole: WholeTree | None = None):
        self.tree, self.start, self.store, self.whole = tree, start, store, whole
        self.branches, self.size = tree.take_branches(), len(tree) - start
        self._calls = itertools.count()
        self._longest = max((len(one.ancestors) + one.stop - one.start for one in self.branches), default=0)
        self._blocks: dict[object, list[DeviceBlock]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> list[Tensor]:
        """Tensors [1, heads, nodes, width] in, one [1, queries, heads, width] for each block out."""
        if self.whole:
            return [self.whole.attend(query, key, value, scoring).transpose(1, 2)]
        if self.store is not None:
            call = next(self._calls)  # Not the layer's index: some layers attend twice, and some are run again.
            key = self.store.append((call, "key"), self.start, key)
            value = self.store.append((call, "value"), self.start, value)
        blocks, outputs = self._blocks_for(scoring, query.shape[1] // key.shape[1], value), []
        for q, (_, keys, bias) in zip(_split(query, [size for size, *_ in blocks]), blocks, strict=True):
            k, v = (t[:, :, keys] if isinstance(keys, slice) else t.index_select(2, keys) for t in (key, value))
            if bias is None:
                k, v = for_a_fused_kernel(q, k, v)
                out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scoring.scale, enable_gqa=True)
            elif scoring.fused or not torch.is_grad_enabled():
                out = attend_masked(q, k, v, bias, scoring)
            else:  # The scores are made again for the backward pass, as SDPA's are.
                out = checkpoint(attend_masked, q, k, v, bias, scoring, use_reentrant=False, preserve_rng_state=False)
            outputs.append(out.transpose(1, 2))
        return outputs

    def _blocks_for(self, scoring: Scoring, repeats: int, like: Tensor) -> list[DeviceBlock]:
        """Layers of one kind share their masks."""
        window = scoring.window if scoring.window and scoring.window < self._longest else None
        repeats = repeats if scoring.fused else 1
        if (kind := (window, scoring.fused, repeats)) not in self._blocks:
            blocks = blocks_of(self.branches, window, scoring.fused)
            self._blocks[kind] = [_to_device(block, repeats, like) for block in blocks]
        return self._blocks[kind]


def _split(tensor: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return tensor.split(sizes, dim=2) if len(sizes) > 1 else [tensor]


def _to_device(block: Block, repeats: int, like: Tensor) -> DeviceBlock:
    keys = block.keys if isinstance(block.keys, slice) else send(block.keys, like.device)
    if block.mask is None:
        return block.queries, keys, None
    mask, width = send(block.mask, like.device).contiguous(), block.mask.shape[1]
    bias = like.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf).repeat(repeats, 1)
    return block.queries, keys, bias if like.is_cpu else pad(bias, (0, -width % ALIGNMENT))[:, :width]


def tree_mask(windowed: bool, device: torch.device) -> Tensor:
    """The `attention_mask` of a pass over trees, for which transformers builds no mask.

    It hands one of four dimensions straight to its layers. One of a single dimension comes to `_mask`, with the window.
    """
    return torch.ones((1,) if windowed else (1, 1, 1, 1), dtype=torch.bool, device=device)


def _mask(stock: Callable[..., Any], attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
    """For trees, a stand-in that is one longer than the window. Only its mask tells every model's layer its window."""
    if attention_mask is None or attention_mask.ndim != 1:
        return stock(attention_mask=attention_mask, **kwargs)
    return attention_mask.expand(1, 1, 1, 1 + (kwargs.get("local_size") or 0))


def _attention(
    stock: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    new_nodes: Sequence[NewNodes] | None = None,
    **kwargs: Any,
) -> Any:
    if new_nodes is None:
        return stock(module, query, key, value, attention_mask, **kwargs)
    window = 0 if attention_mask is None else attention_mask.shape[-1] - 1
    cap = None if stock is sdpa else kwargs.get("softcap")  # Older transformers give Gemma 2 SDPA, which drops its cap.
    scoring = Scoring(kwargs.get("scaling"), window or None, cap, kwargs.get("s_aux"))
    sizes = [new.size for new in new_nodes]
    outputs = []
    for new, q, k, v in zip(new_nodes, _split(query, sizes), _split(key, sizes), _split(value, sizes), strict=True):
        outputs += new.attend(q, k, v, scoring)
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0], None


def _eager(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Each model's file has its own."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **kwargs)


AttentionInterface.register(IMPLEMENTATIONS["sdpa"], partial(_attention, sdpa))
AttentionInterface.register(IMPLEMENTATIONS["eager"], partial(_attention, _eager))
AttentionMaskInterface.register(IMPLEMENTATIONS["sdpa"], partial(_mask, sdpa_mask))
AttentionMaskInterface.register(IMPLEMENTATIONS["eager"], partial(_mask, eager_mask))
