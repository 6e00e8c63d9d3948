"""The update: from a step's data to new weights, under any objective."""

from collections.abc import Mapping
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ..core.settings import TrainSettings
from ..models.policy import Policy
from ..models.team import Team
from .batches import DEFAULT_TOKENS as DEFAULT_TOKENS
from .micro_batcher import MicroBatcher
from .objectives.base import Advantages, Data, Objective, Result
from .optimiser import Optimiser


class Update(NamedTuple):
    """A step's metrics and, under GRPO, the advantage of each episode that had one."""

    metrics: dict[str, float]
    advantages: Advantages


class Learner(Generic[Data]):
    """Trains `policy` on `objective`. Each process of a `team` is given the same data, and computes its share."""

    def __init__(
        self, policy: Policy, objective: Objective[Data], train: TrainSettings, team: Team | None = None
    ) -> None:
        team = team or Team()
        assert objective.grouped or team.size == 1, "Only groups are shared out among processes."
        self.policy, self.objective, self.optimiser = policy, objective, Optimiser(policy, train, team)
        self.batcher = MicroBatcher(policy, self.optimiser, train, team, objective.temperature, objective.grouped)

    def update(self, data: Data, learning_rate: float, seed: int = 0) -> Update:
        torch.manual_seed(seed)  # For LoRA dropout.
        plan = self.objective.plan(data, self.batcher)
        results = []
        for examples in plan.mini_batches:
            loss = self.batcher.backward(examples, plan.loss)
            results.append(Result(loss, self.optimiser.step(learning_rate)))
        return Update(plan.metrics(results), plan.advantages)

    def state(self) -> dict[str, Tensor]:
        return self.optimiser.state() | self.objective.state()

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.optimiser.restore(tensors)
        self.objective.restore(tensors)
