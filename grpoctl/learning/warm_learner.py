"""The update of a warm start: from a batch of demonstrations, or of preferences, to new weights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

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
    """A batch is a list of places in `examples`."""

    def __init__(
        self, policy: Policy, examples: Sequence[Sides], loss: SftLoss | DpoLoss, train: TrainSettings
    ) -> None:
        self._policy, self._examples, self._loss, self._budget = policy, examples, loss, train.micro_batch_tokens
        self._optimiser = Optimiser(policy, train)
        # The starting policy's log-prob of each pair's sides: computed when first needed, and kept for later epochs.
        self._reference = torch.full((len(examples), 2), torch.nan)
        if train.gradient_checkpointing:
            policy.enable_gradient_checkpointing()

    def update(self, batch: Sequence[int], learning_rate: float, seed: int) -> dict[str, float]:
        if isinstance(self._loss, DpoLoss):
            self._complete_reference(batch)
        torch.manual_seed(seed)  # For LoRA dropout.
        metrics: defaultdict[str, float] = defaultdict(float)
        with self._policy.training():
            for part in self._micro_batches(batch):
                loss, measured = self._mean_loss(part)
                share = self._size(part) / self._size(batch)
                self._optimiser.backward(loss * share)
                for name, value in measured.items():
                    metrics[name] += value * share
        norm = self._optimiser.step(learning_rate)
        return {**metrics, "grad_norm": norm or 0.0, "skipped_updates": int(norm is None)}

    def state(self) -> dict[str, Tensor]:
        """The reference is part of it because, computed again in other batches, it would round otherwise."""
        return self._optimiser.state() | {"reference": self._reference}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._optimiser.restore(tensors)
        self._reference = tensors["reference"].clone()

    def _complete_reference(self, batch: Sequence[int]) -> None:
        for part in self._micro_batches([place for place in batch if self._reference[place].isnan().any()]):
            with self._policy.reference():
                self._reference[part] = torch.stack([side.sum() for side in self._logprobs(part)]).view(-1, 2).cpu()

    def _mean_loss(self, part: list[int]) -> tuple[Tensor, dict[str, float]]:
        if isinstance(self._loss, DpoLoss):
            return self._loss(self._logprobs(part), self._reference[part])
        return self._loss(self._logprobs(part))

    def _size(self, part: Sequence[int]) -> int:
        """What the loss is a mean over: pairs, or tokens."""
        return len(part) if isinstance(self._loss, DpoLoss) else sum(_tokens(self._examples[at][0]) for at in part)

    def _logprobs(self, part: Sequence[int]) -> list[Tensor]:
        sides = [side for place in part for side in self._examples[place]]
        values = self._policy.network.logprobs([row for side in sides for row in side])
        return list(values.split([_tokens(side) for side in sides]))

    def _micro_batches(self, batch: Sequence[int]) -> list[list[int]]:
        network = self._policy.network
        whole = [Example(place, [row for side in self._examples[place] for row in side], (), 0.0) for place in batch]
        parts = micro_batches(whole, self._budget or DEFAULT_TOKENS[network.device.type], network.shares_prefixes)
        return [[example.group for example in part] for part in parts]


def _tokens(side: Sequence[Row]) -> int:
    return sum(len(positions) for _, positions in side)
