"""Choosing the next token of each request, from its own random stream."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...core.errors import RunError
from ...models.transfer import send
from .sampler import Decoding, Request

WIDTH = 256


def pick_tokens(logits: Tensor, rows: Sequence[int], requests: Sequence[Request]) -> None:
    """Add a token to each request, from its row of `logits` [rows, vocabulary] and by its own `Decoding`.

    The host waits for the device once, and no request changes before that.
    """
    alike: dict[object, list[tuple[int, Request]]] = {}
    for row, request in zip(rows, requests, strict=True):
        decoding = request.decoding
        key = decoding.temperature, decoding.top_k, decoding.top_p, decoding.min_p
        alike.setdefault(key, []).append((row, request))
    picks = []
    for pairs in alike.values():
        index, members = send([row for row, _ in pairs], logits.device), [request for _, request in pairs]
        if len(alike) == 1:
            picks.append(_pick(logits, index, members))
        else:
            picks.append(_pick(logits[index], torch.arange(len(pairs), device=logits.device), members))
    tokens, logprobs = torch.cat(picks, dim=1).tolist()
    if any(map(math.isnan, logprobs)):
        raise RunError("The policy's logits are not finite. Lower --learning-rate, or --set model.dtype=fp32.")
    ordered = (request for pairs in alike.values() for _, request in pairs)
    for request, token, logprob in zip(ordered, tokens, logprobs, strict=True):
        request.ids.append(int(token))
        request.logprobs.append(logprob)


def _pick(logits: Tensor, index: Tensor, requests: Sequence[Request]) -> Tensor:
    """Tokens and log-probs [2, requests] for requests that sample alike. fp32 holds any token's id exactly."""
    decoding = requests[0].decoding
    logprobs = torch.log_softmax(logits if decoding.temperature in (0, 1) else logits / decoding.temperature, dim=-1)
    if decoding.temperature == 0:
        tokens = logprobs.max(dim=-1).indices[index]
    else:
        tokens = _draw(_truncated(logprobs.exp(), decoding), index, requests)
    return torch.stack([tokens.float(), logprobs[index, tokens.clamp(max=logits.shape[-1] - 1)]])


def _truncated(probs: Tensor, decoding: Decoding) -> Tensor:
    """Top-k, then top-p, then min-p, as in transformers."""
    probs = _top(probs, decoding)
    return probs * (probs >= decoding.min_p * probs.amax(-1, keepdim=True)) if decoding.min_p else probs


def _top(probs: Tensor, decoding: Decoding) -> Tensor:
    if decoding.top_p == 1 and not decoding.top_k:
        return probs
    # A CPU sorts slowly, so it tries the top few first. Elsewhere, seeing whether they suffice would mean waiting.
    top = probs.topk(min(decoding.top_k or (WIDTH if probs.is_cpu else probs.shape[-1]), probs.shape[-1]))
    if probs.is_cpu and not decoding.top_k and top.values.sum(-1).min() < decoding.top_p:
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
    noise = send(np.stack(draws, dtype=np.float64 if probs.is_cpu else np.float32), probs.device)  # Apple has no fp64.
    block = (blocks.sum(-1)[index].log() + noise[:, WIDTH:]).argmax(-1)
    return block * WIDTH + (blocks[index, block].log() + noise[:, :WIDTH]).argmax(-1)
