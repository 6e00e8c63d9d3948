"""Direct preference optimisation: favour each pair's chosen side over its rejected one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.settings import WarmStartSettings
from ...models.transfer import send
from .. import losses
from ..batches import Example, Sides, count_tokens
from ..learner import Learner, Objective, Plan, Results, single_update_metrics


class Dpo(Objective[Sequence[int]]):
    """The mean loss over pairs. A step's data are indices into `examples`."""

    def __init__(self, examples: Sequence[Sides], settings: WarmStartSettings) -> None:
        self._beta, self._loss_type = settings.dpo_beta, settings.dpo_loss_type
        self._rows = [[*chosen, *rejected] for chosen, rejected in examples]
        self._lengths = [[count_tokens(side) for side in sides] for sides in examples]
        # The starting policy's log-prob of each pair's sides: computed when first needed, and kept for later epochs.
        self._reference = torch.full((len(examples), 2), torch.nan)

    def plan(self, data: Sequence[int], learner: Learner[Sequence[int]]) -> Plan[Example]:
        pairs = [Example(index, self._rows[index]) for index in data]  # Both sides go into one micro-batch.
        if new := [pair for pair in pairs if self._reference[pair.group].isnan().any()]:
            sums = {pair.group: self._sums(pair, values) for pair, values in learner.reference_logprobs(new).items()}
            self._reference[list(sums)] = torch.stack([*sums.values()]).cpu()
        reference = dict(zip(pairs, send(self._reference[list(data)], learner.policy.network.device), strict=True))
        rewards: dict[Example, Tensor] = {}

        def loss(pair: Example, logprobs: Tensor) -> Tensor:
            log_ratios = self._sums(pair, logprobs) - reference[pair]
            rewards[pair] = self._beta * log_ratios.detach()
            return losses.dpo_loss(log_ratios, self._lengths[pair.group], self._beta, self._loss_type) / len(pairs)

        def metrics(results: Results) -> dict[str, float]:
            chosen, rejected = torch.stack([*rewards.values()]).cpu().T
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

    def _sums(self, pair: Example, logprobs: Tensor) -> Tensor:
        """[tokens] -> [2]: the log-prob of each side."""
        return torch.stack([side.sum() for side in logprobs.split(self._lengths[pair.group])])
