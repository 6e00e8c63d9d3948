"""Forward and backward passes over any number of examples, in micro-batches that fit in memory."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..core.errors import RunError
from ..core.progress import log
from ..core.settings import TrainSettings
from ..models.policy import Policy
from ..models.team import Team
from .batches import Cost, E, by_prompt, default_budget, micro_batches, split_among
from .optimiser import Optimiser

T = TypeVar("T")

OUT_OF_MEMORY = (
    "The update ran out of memory. Resume with a lower train.micro_batch_tokens, with train.gradient_checkpointing or "
    "with more processes; or start again with a lower rollout.max_context."
)


class MicroBatcher:
    """Gives log-probs at `temperature`. If examples come `grouped`, each group's prompt is computed only once."""

    def __init__(
        self, policy: Policy, optimiser: Optimiser, train: TrainSettings, team: Team, temperature: float, grouped: bool
    ) -> None:
        self._policy, self._network, self._optimiser = policy, policy.network, optimiser
        self.team, self.device, self._temperature, self._grouped = team, policy.network.device, temperature, grouped
        self._budget, self._checkpointing = train.micro_batch_tokens, train.gradient_checkpointing
        if self._checkpointing:
            policy.enable_gradient_checkpointing()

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
        with self._policy.reference():
            return self.logprobs(examples)

    def backward(self, examples: Sequence[E], loss: Callable[[E, Tensor], Tensor]) -> float:
        """Add the gradient of the examples' summed `loss` to the parameters, and give that sum over all processes."""

        def visit(part: list[E], logprobs: Tensor) -> float:
            total = torch.stack([loss(*pair) for pair in _by_example(part, logprobs)]).sum() if part else logprobs
            self._optimiser.backward(total)
            return total.item()

        with self._policy.training():
            return sum(self.team.gather(sum(self._walk(examples, visit))))

    def _walk(self, examples: Sequence[E], visit: Callable[[list[E], Tensor], T]) -> list[T]:
        """Visit each micro-batch with its log-probs. If memory runs out, start again in a way that needs less."""
        while True:
            parts, results = self._micro_batches(examples), []
            try:
                for prompt, run in by_prompt(parts) if self._grouped else [((), parts)]:
                    with self._network.holding(prompt):
                        results += [visit(part, self._forward(part)) for part in run]
                return results
            except torch.OutOfMemoryError:
                pass  # Outside this block the traceback, and the tensors that it holds, are freed.
            self._optimiser.forget_gradient()
            self._use_less_memory(parts)

    def _micro_batches(self, examples: Sequence[E]) -> list[list[E]]:
        longest = max((len(ids) for example in examples for ids, _ in example.rows), default=0)
        budget = self._budget or default_budget(self.device.type, longest if self._grouped else 0)
        parts = micro_batches(examples, budget, self._network.shares_prefixes)
        if self._network.sharded:  # Every process takes part in every pass.
            parts += [[]] * (max(self.team.gather(len(parts))) - len(parts))
        return parts

    def _forward(self, part: Sequence[E]) -> Tensor:
        rows = [row for example in part for row in example.rows]
        return self._network.logprobs(rows, self._temperature) if part else self._network.idle()

    def _use_less_memory(self, parts: list[list[E]]) -> None:
        costs = [Cost(self._network.shares_prefixes).add(part) for part in parts if len(part) > 1]
        if self._network.sharded or (self._checkpointing and not costs):
            raise RunError(OUT_OF_MEMORY)
        if costs:
            self._budget = max(1, max(costs) // 2)
            log.warning(f"Out of memory. Going on with micro-batches of {self._budget} tokens.")
        else:
            self._checkpointing = True
            self._policy.enable_gradient_checkpointing()
            log.warning("Out of memory on a single episode. Going on with gradient checkpointing.")


def _by_example(part: list[E], logprobs: Tensor) -> list[tuple[E, Tensor]]:
    return list(zip(part, logprobs.split([example.tokens for example in part]), strict=True)) if part else []
