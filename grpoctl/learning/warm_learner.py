"""The update of a warm start: from a batch of demonstrations, or of preferences, to new weights."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.settings import TrainSettings
from ..models.network import Row
from ..models.policy import Policy
from .batches import Example, micro_batches
from .learner import DEFAULT_TOKENS
from .optimiser import Optimiser
from .trl_losses import DpoLoss, SftLoss

Sides = Sequence[Sequence[Row]]
"""One example: the contexts of its demonstration, or those of its chosen and of its rejected side."""


class WarmLearner:
    def __init__(self, policy: Policy, loss: SftLoss | DpoLoss, settings: TrainSettings) -> None:
        self._policy, self._loss, self._budget = policy, loss, settings.micro_batch_tokens
        self.optimiser = Optimiser(policy, settings)
        if settings.gradient_checkpointing:
            policy.enable_gradient_checkpointing()

    def update(self, batch: Sequence[Sides], learning_rate: float, seed: int) -> dict[str, float]:
        torch.manual_seed(seed)  # For LoRA dropout.
        metrics: defaultdict[str, float] = defaultdict(float)
        for part in self._micro_batches(batch):
            share = self._size(part) / self._size(batch)
            for name, value in self._accumulate(part, share).items():
                metrics[name] += value * share
        norm = self.optimiser.step(learning_rate)
        return {**metrics, "grad_norm": norm or 0.0, "skipped_updates": int(norm is None)}

    def _accumulate(self, part: Sequence[Sides], share: float) -> dict[str, float]:
        reference: Sequence[Tensor] = ()
        if isinstance(self._loss, DpoLoss):
            with self._policy.reference():
                reference = self._logprobs(part)
        with self._policy.training():
            logprobs = self._logprobs(part)
            loss, metrics = self._loss(logprobs, reference) if isinstance(self._loss, DpoLoss) else self._loss(logprobs)
            self.optimiser.backward(loss * share)
        return metrics

    def _size(self, part: Sequence[Sides]) -> int:
        """What the loss is a mean over: pairs, or tokens."""
        return len(part) if isinstance(self._loss, DpoLoss) else sum(_tokens(sides[0]) for sides in part)

    def _logprobs(self, part: Sequence[Sides]) -> Sequence[Tensor]:
        sides = [side for sides in part for side in sides]
        values = self._policy.network.logprobs([row for side in sides for row in side])
        return list(values.split([_tokens(side) for side in sides]))

    def _micro_batches(self, batch: Sequence[Sides]) -> list[list[Sides]]:
        network = self._policy.network
        whole = [Example(place, [row for side in sides for row in side], (), 0.0) for place, sides in enumerate(batch)]
        parts = micro_batches(whole, self._budget or DEFAULT_TOKENS[network.device.type], network.shares_prefixes)
        return [[batch[example.group] for example in part] for part in parts]


def _tokens(side: Sequence[Row]) -> int:
    return sum(len(positions) for _, positions in side)
