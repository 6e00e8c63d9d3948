"""How an attention layer weighs its keys, and attention under a mask by that rule."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class Scoring(NamedTuple):
    """A token sees the last `window` tokens, itself among them. Scores stay within `cap`, as in Gemma 2.

    `sinks` [heads] are each head's score for attending to nothing, as in gpt-oss.
    """

    scale: float | None = None
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None

    @property
    def fused(self) -> bool:
        """Whether SDPA can compute it."""
        return self.cap is None and self.sinks is None

    def weights(self, products: Tensor, width: int, hidden: Tensor) -> Tensor:
        """From the products [1, heads, queries, keys] of vectors of `width`. The `hidden` keys get none."""
        scores = products.float() * (width**-0.5 if self.scale is None else self.scale)
        if self.cap is not None:
            scores = (scores / self.cap).tanh() * self.cap
        scores = scores.masked_fill(hidden, -torch.inf)
        if self.sinks is None:
            return scores.softmax(-1)
        return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(self.sinks.float()[:, None, None])).exp()


def attend_masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """Tensors [1, heads, nodes, width] in and out. `mask` is as SDPA takes it, and holds any window.

    The query heads that share a key head become more rows, so its keys are read once and never copied. For SDPA the
    mask's rows must be repeated to match.
    """
    _, heads, count, width = query.shape
    rows = query.reshape(1, key.shape[1], -1, width)
    if scoring.fused:
        out = scaled_dot_product_attention(rows, key, value, mask, scale=scoring.scale)
    else:
        hidden = ~mask[:count] if mask.dtype == torch.bool else mask[:count] < 0
        weights = scoring.weights((rows @ key.mT).view(1, heads, count, -1), width, hidden)
        out = weights.to(value.dtype).view(*rows.shape[:3], -1) @ value
    return out.reshape(1, heads, count, -1)
