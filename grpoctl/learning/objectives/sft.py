"""Supervised fine-tuning: imitate demonstrations."""

from collections.abc import Sequence

from .. import losses
from ..batches import Example, Sides
from ..learner import Learner, Objective, Plan


class Sft(Objective[Sequence[int]]):
    """The mean loss over all reply tokens. A step's data are indices into `examples`."""

    def __init__(self, examples: Sequence[Sides]) -> None:
        self._rows = [demonstration for (demonstration,) in examples]

    def plan(self, data: Sequence[int], learner: Learner[Sequence[int]]) -> Plan[Example]:
        examples = [Example(index, self._rows[index]) for index in data]
        tokens = sum(example.tokens for example in examples)
        return Plan([examples], lambda _, logprobs: losses.sft_loss(logprobs).sum() / tokens)
