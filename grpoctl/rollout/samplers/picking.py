"""Choosing the next token of each request, from its own random stream."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...core.errors import RunError
from .sampler import Decoding, Request

WIDTH = 256


def pick_tokens(logits: Tensor, rows: Sequence[int], requests: Sequence[Request]) -> None:
    """Add a token to each request, from its row of `logits` [rows, vocabulary]. All share one `Decoding`."""
    decoding = requests[0].decoding
    logprobs = torch.log_softmax(logits if decoding.temperature in (0, 1) else logits / decoding.temperature, dim=-1)
    index = torch.tensor(rows, device=logits.device)
    if decoding.temperature == 0:
        tokens = logprobs.max(dim=-1).indices[index]
    else:
        tokens = _draw(_truncated(logprobs.exp(), decoding), index, requests)
    chosen = logprobs[index, tokens.clamp(max=logits.shape[-1] - 1)]
    if chosen.isnan().any():
        raise RunError("The policy's logits are not finite. Lower --learning-rate, or --set model.dtype=fp32.")
    for request, token, logprob in zip(requests, tokens.tolist(), chosen.tolist(), strict=True):
        request.ids.append(token)
        request.logprobs.append(logprob)


def _truncated(probs: Tensor, decoding: Decoding) -> Tensor:
    """Top-k, then top-p, then min-p, as in transformers."""
    probs = _top(probs, decoding)
    return probs * (probs >= decoding.min_p * probs.amax(-1, keepdim=True)) if decoding.min_p else probs


def _top(probs: Tensor, decoding: Decoding) -> Tensor:
    if decoding.top_p == 1 and not decoding.top_k:
        return probs
    top = probs.topk(min(decoding.top_k or WIDTH, probs.shape[-1]))
    if not decoding.top_k and top.values.sum(-1).min() < decoding.top_p:
        top = probs.topk(probs.shape[-1])
    mass = top.values.sum(-1, keepdim=True) if decoding.top_k else 1.0
    needed = top.values.cumsum(-1) - top.values < decoding.top_p * mass
    return torch.zeros_like(probs).scatter_(-1, top.indices, top.values * needed)


def _draw(probs: Tensor, index: Tensor, requests: Sequence[Request]) -> Tensor:
    """Gumbel-max twice: a block of the vocabulary, then a token in it. That needs few random numbers.

    Inverting the cumulative sum would be simpler, but there the rounding that comes with another batch often changes
    the token. Here it takes a near-exact tie.
    """
    blocks = torch.nn.functional.pad(probs, (0, -probs.shape[-1] % WIDTH)).view(len(probs), -1, WIDTH)
    size = WIDTH + blocks.shape[1]
    draws = [np.random.Generator(np.random.Philox([r.seed, len(r.ids)])).gumbel(size=size) for r in requests]
    noise = torch.from_numpy(np.stack(draws)).to(probs.device)
    block = (blocks.sum(-1)[index].log() + noise[:, WIDTH:]).argmax(-1)
    return block * WIDTH + (blocks[index, block].log() + noise[:, :WIDTH]).argmax(-1)
