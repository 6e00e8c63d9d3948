"""The losses, for one example at a time. Unless it says otherwise, a tensor is [tokens]: those that carry loss."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..core.settings import GrpoSettings

MAX_LOG_RATIO = 20.0
CISPO_CAP = 5.0


def ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def policy_loss(logprobs: Tensor, old: Tensor, advantage: float, settings: GrpoSettings) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether it was clipped.

    PPO's clipped surrogate with DAPO's two bounds (Yu et al. 2025), on token or sequence ratios (GSPO, Zheng et al.
    2025), or CISPO's clipped weight (MiniMax 2025).
    """
    log_ratio = logprobs - old
    if settings.importance_sampling_level == "sequence":
        log_ratio = log_ratio.mean().expand_as(logprobs)
    weight = ratio(log_ratio)
    if settings.loss_type == "cispo":
        capped = weight.detach().clamp(max=settings.epsilon_high or CISPO_CAP)
        return -capped * advantage * logprobs, capped < weight
    clipped = weight.clamp(1 - settings.epsilon, 1 + (settings.epsilon_high or settings.epsilon))
    capped = weight if settings.delta is None else weight.clamp(max=settings.delta)
    objective = torch.min(capped * advantage, clipped * advantage)
    return -objective, objective != weight * advantage


def teacher_loss(logprobs: Tensor, advantage: float, weight: float) -> Tensor:
    """Imitation, as far as the teacher beat its group. Pushing down what the policy never sampled has no floor."""
    return -weight * max(advantage, 0.0) * logprobs


def sampler_correction(old: Tensor, sampled: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling (Yao et al. 2025): the learner's probability over the sampler's."""
    return ratio(old - sampled).clamp(max=cap)


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3 estimator of KL(policy || reference)."""
    log_ratio = (reference - logprobs).clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def distillation_loss(logprobs: Tensor, old: Tensor, scores: Tensor) -> Tensor:
    """KL(policy || source) at each position, from the sampled token alone (on-policy distillation).

    `scores` are the source's log-probs. Over tokens drawn from `old`, its mean and its gradient's are the full KL's.
    """
    return ratio(logprobs - old) * (logprobs.detach() - scores)


def token_weights(lengths: Sequence[int], loss_type: str, max_length: int, mini_batches: int) -> list[float]:
    """What a token of each of a step's episodes counts for in its update. A masked episode has length 0.

    The weights come from the whole step, as in TRL, so neither its micro-batch nor its mini-batch changes a token's.
    """
    if loss_type == "grpo":
        return [mini_batches / (max(length, 1) * len(lengths)) for length in lengths]
    tokens = max(sum(lengths), 1)
    divisor = {"dr_grpo": len(lengths) * max_length, "dapo": tokens, "cispo": tokens}[loss_type]
    return [mini_batches / divisor for _ in lengths]


def sft_loss(logprobs: Tensor) -> Tensor:
    """Cross-entropy."""
    return -logprobs


def dpo_loss(log_ratios: Tensor, lengths: Sequence[int], beta: float, loss_type: str) -> Tensor:
    """One pair's loss. `log_ratios` [2] is log(policy / reference) of its chosen and its rejected side.

    DPO (Rafailov et al. 2023), SLiC (Zhao et al. 2023), IPO (Azar et al. 2023), APO (D'Oosterlinck et al. 2024).
    """
    chosen, rejected = log_ratios
    margin = beta * (chosen - rejected)
    by_type: dict[str, Tensor] = {
        "sigmoid": -logsigmoid(margin),
        "hinge": torch.relu(1 - margin),
        "ipo": (chosen / max(lengths[0], 1) - rejected / max(lengths[1], 1) - 1 / (2 * beta)) ** 2,
        "apo_zero": 1 - torch.sigmoid(beta * chosen) + torch.sigmoid(beta * rejected),
        "apo_down": torch.sigmoid(beta * chosen) + 1 - torch.sigmoid(margin),
    }
    return by_type[loss_type]
