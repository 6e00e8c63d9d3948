"""Episodes as the learner sees them, and their division into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from ..models.network import Row
from ..models.tree import PrefixTree


@dataclass(frozen=True, eq=False)
class Example:
    """An episode's contexts and the sampler's log-probs of its tokens. One that is masked has neither.

    One that is `taught` was written by a teacher, so `sampled` only counts its tokens.
    """

    group: int
    rows: Sequence[Row]
    sampled: Sequence[float]
    advantage: float
    taught: bool = False


def micro_batches(examples: Sequence[Example], budget: int, shared: bool) -> list[list[Example]]:
    """Fill batches up to `budget` computed tokens. A group is cut only if it cannot fit, and an episode never."""
    batches: list[list[Example]] = []
    current: list[Example] = []
    cost = Cost(shared)
    for _, members in groupby(examples, key=lambda example: example.group):
        group = list(members)
        for piece in [group] if Cost(shared).add(group) <= budget else [[example] for example in group]:
            if cost.add(piece) > budget and current:
                batches.append(current)
                current, cost = [], Cost(shared)
                cost.add(piece)
            current += piece
    return [*batches, current] if current else batches


def dealt(examples: Sequence[Example], hands: int, shared: bool) -> list[list[Example]]:
    """Whole groups for each of several processes: the one with most tokens first, to the process that has fewest."""
    groups = [list(members) for _, members in groupby(examples, key=lambda example: example.group)]
    costs = [Cost(shared).add(group) for group in groups]
    result: list[list[Example]] = [[] for _ in range(hands)]
    loads = [0] * hands
    for cost, group in sorted(zip(costs, groups, strict=True), key=lambda pair: -pair[0]):
        hand = loads.index(min(loads))
        result[hand] += group
        loads[hand] += cost
    return result


class Cost:
    """Counts the tokens of a forward pass: a tree's nodes, or padded rows."""

    def __init__(self, shared: bool) -> None:
        self._tree = PrefixTree() if shared else None
        self._lengths: list[int] = []

    def add(self, examples: Sequence[Example]) -> int:
        for example in examples:
            for ids, _ in example.rows:
                self._lengths.append(len(ids) - 1)
                if self._tree is not None:
                    self._tree.extend([], ids[:-1])
        return len(self._lengths) * max(self._lengths) if self._tree is None else len(self._tree)
