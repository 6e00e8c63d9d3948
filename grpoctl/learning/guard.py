"""`train.guard`: check each update on the step's best episodes, and keep only a part of one that overshot."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .batches import Cost, E

if TYPE_CHECKING:
    from .learner import Learner, Plan

MOST_FALL = 0.03  # Nats a token. Updates that taught gave up to 0.017, and one that ruined a policy 0.15.
SAMPLE_SHARE = 0.2  # Of an update's tokens, which go backward too.
GROW_AFTER = 3  # Updates.
LEAST_SCALE = 2.0**-12
MOST_HALVINGS = 4  # At once.


class Guard:
    """Takes a learner's optimiser steps, at a `scale` of their rate that it carries from one to the next.

    The scale is a power of 2, so that rounding, which depends on packing, does not reach the weights through it.
    """

    def __init__(self, learner: "Learner[Any]") -> None:
        self._learner, self._team, self._optimiser = learner, learner.team, learner.optimiser
        network = learner.policy.network
        dropout = any(isinstance(module, nn.Dropout) and module.p for module in network.model.modules())
        self._noisy = dropout or network.dtype != torch.float32
        self.scale = 1.0
        self._held = 0  # Updates since the scale changed.
        self._checked_rate = 0.0

    def step(self, batch: Sequence[E], plan: "Plan[E]", rate: float) -> tuple[float, float | None] | None:
        """Update on `batch`, and give the loss and the gradient's norm. None: no example has a gradient."""
        if not any(self._team.gather(bool(batch))):
            return None
        sample, period = self._sample(batch, plan)
        before: dict[E, Tensor] = {}

        def loss(example: E, logprobs: Tensor) -> Tensor:
            if example in sample:
                before[example] = logprobs.detach()
            return plan.loss(example, logprobs)

        if period and self.scale < 1 and self._held >= GROW_AFTER:
            self.scale, self._held = 2 * self.scale, 0
        total, norm = self._learner.backward(batch, loss), self._optimiser.step(rate * self.scale)
        if period and norm is not None:
            due = self._held % period == 0 or rate * self.scale > self._checked_rate
            self._held += 1
            if due:
                self._check(sample, before, rate)
        return total, norm

    def state(self) -> dict[str, Tensor]:
        return {"guard": torch.tensor([self.scale, self._held, self._checked_rate], dtype=torch.float64)}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.scale, held, self._checked_rate = tensors["guard"].tolist()
        self._held = int(held)

    def _sample(self, batch: Sequence[E], plan: "Plan[E]") -> tuple[list[E], int]:
        """This process's part of the sample, and once in how many updates it is affordable. 0: there is no sample.

        It is the best example of each of the groups that have the best. Nothing in it depends on the processes.
        """
        groups = [list(members) for _, members in groupby(batch, key=lambda example: example.group)]
        best = [example for group in groups if plan.merit(example := max(group, key=plan.merit)) > 0]
        own = [(-plan.merit(example), example.group, Cost(True).add([example])) for example in best]
        shares = self._team.gather((own, sum(Cost(True).add(group) for group in groups)))
        ranked = sorted(entry for entries, _ in shares for entry in entries)
        if not ranked:
            return [], 0
        budget, costs = SAMPLE_SHARE * sum(tokens for _, tokens in shares), [cost for *_, cost in ranked]
        count = max(1, sum(cost <= budget for cost in accumulate(costs)))
        chosen = {group for _, group, _ in ranked[:count]}
        return [example for example in best if example.group in chosen], max(1, int(costs[0] / budget))

    def _check(self, sample: list[E], before: dict[E, Tensor], rate: float) -> None:
        """Shrink the update that was just made until the sample's fall is within bounds."""
        fall = self._fall(before, after := self._learner.logprobs(sample))
        if fall > MOST_FALL and self._noisy:  # No scale would close the gap between the update's own pass and these.
            self._optimiser.redo(0.0)
            fall = self._fall(before := self._learner.logprobs(sample), after)
            self._optimiser.redo(rate * self.scale)
        while fall > MOST_FALL and self.scale > LEAST_SCALE:
            halvings = math.ceil(min(math.log2(fall / MOST_FALL) / 2, MOST_HALVINGS))  # It grows about as scale².
            self.scale, self._held = max(self.scale / 2**halvings, LEAST_SCALE), 0
            self._optimiser.redo(rate * self.scale)
            fall = self._fall(before, self._learner.logprobs(sample))
        self._checked_rate = rate * self.scale

    def _fall(self, before: Mapping[E, Tensor], after: Mapping[E, Tensor]) -> float:
        """The mean fall of log-probs over all processes. A rise makes up for nothing, and likely tokens count most."""
        sums = [0.0, 0.0]
        if after:
            old, new = (torch.cat([side[example] for example in after]) for side in (before, after))
            sums = torch.stack([(old.exp() * (old - new).relu()).sum(), old.exp().sum()]).tolist()
        fallen, weight = map(sum, zip(*self._team.gather(sums), strict=True))
        return math.inf if math.isnan(fallen) else float(fallen / (weight or 1.0))
