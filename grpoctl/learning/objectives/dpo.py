"""Direct preference optimisation: favour each pair's chosen side over its rejected one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.settings import WarmStartSettings
from .. import losses
from ..batches import Example, Sides, count_tokens
from ..micro_batcher import MicroBatcher
from .base import Objective, Plan, Result, single_update_metrics


@dataclass(frozen=True, eq=False)
class Pair(Example):
    """Both sides as one example, so that they share a micro-batch. `lengths` are the tokens of each."""

    lengths: list[int]

    def sums(self, logprobs: Tensor) -> Tensor:
        """[tokens] -> [2]: the log-prob of each side."""
        return torch.stack([side.sum() for side in logprobs.split(self.lengths)])


class Dpo(Objective[Sequence[int]]):
    """The mean loss over pairs. A step's data are indices into `examples`."""

    def __init__(self, examples: Sequence[Sides], settings: WarmStartSettings) -> None:
        self._examples, self._beta, self._loss_type = examples, settings.dpo_beta, settings.dpo_loss_type
        # The starting policy's log-prob of each pair's sides: computed when first needed, and kept for later epochs.
        self._reference = torch.full((len(examples), 2), torch.nan)

    def plan(self, data: Sequence[int], batcher: MicroBatcher) -> Plan[Pair]:
        pairs = [self._pair(index) for index in data]
        if new := [pair for pair in pairs if self._reference[pair.group].isnan().any()]:
            for pair, logprobs in batcher.reference_logprobs(new).items():
                self._reference[pair.group] = pair.sums(logprobs).cpu()
        rewards: dict[Pair, Tensor] = {}

        def loss(pair: Pair, logprobs: Tensor) -> Tensor:
            log_ratios = pair.sums(logprobs) - self._reference[pair.group].to(logprobs.device)
            rewards[pair] = self._beta * log_ratios.detach()
            return losses.dpo_loss(log_ratios, pair.lengths, self._beta, self._loss_type) / len(pairs)

        def metrics(results: Sequence[Result]) -> dict[str, float]:
            chosen, rejected = torch.stack([*rewards.values()]).T
            return single_update_metrics(results) | {
                "rewards/chosen": chosen.mean().item(),
                "rewards/rejected": rejected.mean().item(),
                "rewards/margins": (chosen - rejected).mean().item(),
                "rewards/accuracies": (chosen > rejected).float().mean().item(),
            }

        return Plan([pairs], loss, metrics)

    def state(self) -> dict[str, Tensor]:
        """The reference's log-probs. Computed again in other batches, they would round otherwise."""
        return {"reference": self._reference}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._reference = tensors["reference"].clone()

    def _pair(self, index: int) -> Pair:
        chosen, rejected = self._examples[index]
        return Pair(index, [*chosen, *rejected], [count_tokens(chosen), count_tokens(rejected)])
