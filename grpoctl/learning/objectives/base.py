"""What the learner asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch import Tensor

from ..batches import E

if TYPE_CHECKING:
    from ..learner import Learner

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
    micro-batching cannot change the gradient.
    """

    mini_batches: Sequence[Sequence[E]]
    loss: Callable[[E, Tensor], Tensor]
    metrics: Callable[[Results], dict[str, float]] = single_update_metrics
    advantages: Advantages = field(default_factory=dict)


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
