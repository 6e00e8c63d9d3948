"""The update: from a step's data to new weights, under any objective, in micro-batches that fit in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..core.settings import TrainSettings
from ..models.devices.room import is_out_of_memory
from ..models.policy import Policy
from ..models.team import Team
from .batches import Cost, E, by_prompt, micro_batches, split_among
from .budget import Budget
from .guard import Guard
from .optimiser import Optimiser

T = TypeVar("T")
Data = TypeVar("Data")

Advantages = dict[tuple[int, int], float]
"""By the episode's `group` and `sample`."""

Results = Sequence[tuple[float, float | None]]
"""Each optimiser step's loss and gradient norm. With no norm it was skipped, since the gradient was not finite."""


def single_update_metrics(results: Results) -> dict[str, float]:
    [(loss, norm)] = results
    return {"loss": loss, "grad_norm": norm or 0.0, "skipped_updates": int(norm is None)}


@dataclass(frozen=True)
class Plan(Generic[E]):
    """A training step's work: one optimiser step for each mini-batch, on the sum of its examples' `loss`.

    `loss` gets an example and its log-probs [tokens]. It divides by the whole batch's size itself, so that
    micro-batching cannot change the gradient. If a pass fails, it is called again for examples that it has seen in
    the same optimiser step, so whatever it records must replace the earlier record.

    For `train.guard`, a mini-batch holds only examples that have a gradient, and an update should not make those with
    a `merit` above 0 much less likely.
    """

    mini_batches: Sequence[Sequence[E]]
    loss: Callable[[E, Tensor], Tensor]
    metrics: Callable[[Results], dict[str, float]] = single_update_metrics
    advantages: Advantages = field(default_factory=dict)
    merit: Callable[[E], float] = lambda _: 0.0


class Objective(ABC, Generic[Data]):
    """Turns a step's data into a plan."""

    temperature = 1.0  # Of the log-probs.
    grouped = False  # Whether examples come in groups that share a prompt.

    @abstractmethod
    def plan(self, data: Data, learner: "Learner[Data]") -> Plan[Any]:
        """Make the plan. `learner` gives any log-probs that the loss needs beforehand, such as the reference's."""

    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint keeps besides the optimiser's. A resume overwrites them in place."""
        return {}


class Update(NamedTuple):
    metrics: dict[str, float]
    advantages: Advantages


class Learner(Generic[Data]):
    """Trains `policy` on `objective`. Each process of a `team` is given the same data, and computes its share."""

    def __init__(
        self, policy: Policy, objective: Objective[Data], train: TrainSettings, team: Team | None = None
    ) -> None:
        self.policy, self._network, self.objective, self.team = policy, policy.network, objective, team or Team()
        assert objective.grouped or self.team.size == 1, "Only groups are shared out among processes."
        self.optimiser = Optimiser(policy, train, self.team)
        self._budget = Budget(policy, train, objective.grouped)
        self._guard = Guard(self) if train.guard else None
        self.interrupted = False  # Another thread sets it to end an update.

    def update(self, data: Data, learning_rate: float, seed: int = 0) -> Update:
        """Take an optimiser step for each mini-batch that the objective makes of `data`."""
        torch.manual_seed(seed)  # For LoRA dropout.
        plan = self.objective.plan(data, self)
        if guard := self._guard:
            steps = [(guard.step(batch, plan, learning_rate), guard.scale) for batch in plan.mini_batches]
            scale = fmean([scale for result, scale in steps if result] or [guard.scale])
            metrics = plan.metrics([result for result, _ in steps if result])
            return Update(metrics | {"step_scale": scale}, plan.advantages)
        results = [(self.backward(batch, plan.loss), self.optimiser.step(learning_rate)) for batch in plan.mini_batches]
        return Update(plan.metrics(results), plan.advantages)

    def state(self) -> dict[str, Tensor]:
        return self.optimiser.state() | self.objective.state() | (self._guard.state() if self._guard else {})

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.optimiser.restore(tensors)
        if self._guard:
            self._guard.restore(tensors)
        for name, tensor in self.objective.state().items():
            tensor.copy_(tensors[name])

    def own_share(self, examples: list[E]) -> list[E]:
        """The examples that fall to this process."""
        if self.team.size == 1:
            return examples
        own = set(split_among(examples, self.team.size, self._network.shares_prefixes)[self.team.rank])
        return [example for example in examples if example in own]

    def logprobs(self, examples: Sequence[E]) -> dict[E, Tensor]:
        """Each example's log-probs [tokens], without gradients."""
        with torch.no_grad():
            return dict(pair for pairs in self._walk(examples, _by_example) for pair in pairs)

    def reference_logprobs(self, examples: Sequence[E]) -> dict[E, Tensor]:
        with self.policy.reference():
            return self.logprobs(examples)

    def backward(self, examples: Sequence[E], loss: Callable[[E, Tensor], Tensor]) -> float:
        """Add the gradient of the examples' summed `loss` to the parameters, and give that sum over all processes."""

        def visit(part: list[E], logprobs: Tensor) -> Tensor:
            total = torch.stack([loss(*pair) for pair in _by_example(part, logprobs)]).sum() if part else logprobs
            self.optimiser.backward(total)
            return total.detach()

        with self.policy.training():
            totals = self._walk(examples, visit)
        return sum(self.team.gather(sum(torch.stack(totals).tolist() if totals else [])))

    def _walk(self, examples: Sequence[E], visit: Callable[[list[E], Tensor], T]) -> list[T]:
        """Visit each micro-batch with its log-probs. Start again if memory runs out, or a fast path fails."""
        while parts := self._micro_batches(examples):
            results: list[T] = []
            try:
                for prompt, run in by_prompt(parts) if self.objective.grouped else [((), parts)]:
                    part = run[0]
                    with self._network.holding(prompt):
                        for part in run:
                            results.append(visit(part, self._forward(part)))
                return results
            except Exception as error:
                if is_out_of_memory(error):
                    cost = Cost(self._network.shares_prefixes).add(part) if part else 0
                    self._budget.ran_out(cost, len(part), torch.is_grad_enabled())
                elif not self._network.drop_flex(error):
                    raise
            self.optimiser.forget_gradient()  # By now the traceback, and the tensors that it held, are freed.
        return []

    def _micro_batches(self, examples: Sequence[E]) -> list[list[E]]:
        longest = max((len(ids) for example in examples for ids, _ in example.rows), default=0)
        budget = self._budget.tokens(longest, self.optimiser.bytes_to_come())
        parts = micro_batches(examples, budget, self._network.shares_prefixes)
        if self._network.sharded:  # Every process takes part in every pass.
            parts += [[]] * (max(self.team.gather(len(parts))) - len(parts))
        return parts

    def _forward(self, part: Sequence[E]) -> Tensor:
        if self.interrupted:
            raise KeyboardInterrupt
        rows = [row for example in part for row in example.rows]
        return self._network.logprobs(rows, self.objective.temperature) if part else self._network.idle()


def _by_example(part: list[E], logprobs: Tensor) -> list[tuple[E, Tensor]]:
    return list(zip(part, logprobs.split([example.tokens for example in part]), strict=True)) if part else []
