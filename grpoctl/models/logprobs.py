"""Log-probs of chosen tokens, without ever holding the logits of more than a few positions."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 2**23


def chosen_logprobs(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    vocab: int,
    frozen: bool,
    chunk_logits: int = CHUNK_LOGITS,
) -> Tensor:
    """hidden [n, width] and targets [n] give log-probs [n]. `frozen` says that `head` has nothing to train."""

    def compute(rows: Tensor, tokens: Tensor) -> Tensor:
        logits = head(rows) if temperature == 1 else head(rows) / temperature
        return -torch.nn.functional.cross_entropy(logits, tokens, reduction="none")

    def linearised(rows: Tensor, tokens: Tensor) -> Tensor:
        # A log-prob depends on its own row alone, so its gradient can be taken now and the logits need no second pass.
        leaf = rows.detach().requires_grad_()
        values = compute(leaf, tokens)
        (gradient,) = torch.autograd.grad(values.sum(), leaf)
        return values.detach() + ((rows - leaf.detach()).float() * gradient).sum(-1)

    # glibc reuses blocks of under 32 MiB, which is quick, but over many chunks its heap fragments into gigabytes.
    # One row more, and each chunk goes back to the system.
    size = max(1, chunk_logits // vocab + (len(hidden) * vocab > 8 * chunk_logits))
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    if not torch.is_grad_enabled():
        return torch.cat([compute(*chunk) for chunk in chunks])
    if frozen:
        return torch.cat([linearised(*chunk) for chunk in chunks])
    return torch.cat([checkpoint(compute, *chunk, use_reentrant=False) for chunk in chunks])
