"""What the learner asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from ..batches import E
from ..micro_batcher import MicroBatcher

Data = TypeVar("Data")

Advantages = dict[tuple[int, int], float]
"""By the episode's `group` and `sample`."""


class Result(NamedTuple):
    """Of one optimiser step. `grad_norm` is None if the gradient was not finite, so that the step was skipped."""

    loss: float
    grad_norm: float | None


def single_update_metrics(results: Sequence[Result]) -> dict[str, float]:
    [(loss, norm)] = results
    return {"loss": loss, "grad_norm": norm or 0.0, "skipped_updates": int(norm is None)}


@dataclass(frozen=True)
class Plan(Generic[E]):
    """A training step's work: one optimiser step for each mini-batch, on the sum of its examples' `loss`.

    `loss` gets an example and its log-probs [tokens]. It divides by the whole batch's size itself, so that
    micro-batching cannot change the gradient.
    """

    mini_batches: Sequence[Sequence[E]]
    loss: Callable[[E, Tensor], Tensor]
    metrics: Callable[[Sequence[Result]], dict[str, float]] = single_update_metrics
    advantages: Advantages = field(default_factory=dict)


class Objective(ABC, Generic[Data]):
    """Turns a step's data into a plan. For `temperature` and `grouped`, see `MicroBatcher`."""

    temperature = 1.0
    grouped = False

    @abstractmethod
    def plan(self, data: Data, batcher: MicroBatcher) -> Plan[Any]:
        """`batcher` gives any log-probs that the loss needs beforehand, such as the reference's."""

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint must keep besides the optimiser's state."""
        return {}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        return None
