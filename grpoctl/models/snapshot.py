"""A frozen copy of a policy, which can sample on one thread while the policy trains on another."""

import copy
from typing import Any

import torch
from torch import nn

from ..core.errors import UsageError
from .policy import Policy

PROBE = ([1, 2, 3, 4], [1, 2, 3])


def snapshot(policy: Policy) -> Policy:
    """Copy what trains, and every module with its switches. The frozen weights are shared, and take no more memory."""
    # FlexAttention may be compiled again in any pass, and torch.fx then patches the modules of every thread.
    policy.network.flex_from = None
    memo = frozen_parts(policy.network.model)
    for weight in policy.trainable.values():
        # A Parameter's own deep copy would part it from the views of it that fused layers hold.
        memo[id(weight)] = nn.Parameter(copy.deepcopy(weight.detach(), memo), requires_grad=False)
    copied = copy.copy(policy)
    copied.network, copied.peft, copied.trainable = copy.deepcopy((policy.network, policy.peft, policy.trainable), memo)
    _prove_apart(copied)
    catch_up(copied, policy)
    return copied


def frozen_parts(model: Any) -> dict[int, Any]:
    """A memo for `copy.deepcopy`, with which a copy of the model shares all that does not train."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    scales = [getattr(weight, "quant_state", None) for weight in frozen]
    return {id(part): part for part in [*frozen, *scales, *model.buffers()]}


def catch_up(copied: Policy, policy: Policy) -> None:
    """Give a snapshot the policy's present weights, and their version, which a server may hold already."""
    copied.assign(policy.trainable)
    copied.version = policy.version


@torch.no_grad()
def _prove_apart(copied: Policy) -> None:
    """Refuse a copy that still computes with the original, as it would where a model's code holds it in a closure."""
    before = copied.network.logprobs([PROBE])
    for weight in copied.trainable.values():
        weight.add_(0.1)
    if torch.equal(copied.network.logprobs([PROBE]), before):
        name = type(copied.network.model).__name__
        raise UsageError(f"{name} cannot be copied to play with older weights. Use --set train.lag=0.")
