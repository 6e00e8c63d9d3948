"""Examples as the learner sees them, and their division into micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from operator import eq
from typing import TypeVar

from ..models.network import Row
from ..models.prefix.tree import PrefixTree

Sides = Sequence[Sequence[Row]]
"""A warm start's example: the contexts of its demonstration, or those of its chosen and of its rejected side."""


@dataclass(frozen=True, eq=False)
class Example:
    """The contexts that one term of a loss needs together. An objective adds fields of its own in a subclass."""

    group: int
    rows: Sequence[Row]

    @property
    def tokens(self) -> int:
        return count_tokens(self.rows)


E = TypeVar("E", bound=Example)


def count_tokens(rows: Sequence[Row]) -> int:
    """How many tokens carry loss."""
    return sum(len(positions) for _, positions in rows)


def micro_batches(examples: Sequence[E], budget: int, shared: bool) -> list[list[E]]:
    """Fill batches up to `budget` computed tokens. An example is never cut.

    A group is cut only if it cannot fit, and then has batches of its own, so that they can all go on from its prompt.
    """
    batches: list[list[E]] = []
    cost = None
    for _, members in groupby(examples, key=lambda example: example.group):
        group = list(members)
        whole = Cost(shared).add(group) <= budget
        cost = cost if whole else None
        for piece in [group] if whole else [[example] for example in group]:
            if cost is None or cost.add(piece) > budget:
                batches.append([])
                cost = Cost(shared)
                cost.add(piece)
            batches[-1] += piece
        cost = cost if whole else None
    return batches


def by_prompt(batches: Sequence[list[E]]) -> Iterator[tuple[Sequence[int], list[list[E]]]]:
    """The batches of each group that was cut, with the start that its episodes share. Others come with no tokens."""
    for _, run in groupby(batches, key=lambda batch: batch[0].group if batch else None):
        parts = list(run)
        examples = [example for part in parts for example in part] if len(parts) > 1 else []
        prefix = examples[0].rows[0][0] if examples else ()
        for example in examples:
            prefix = prefix[: _in_common(prefix, example.rows[0][0])]
        for ids, positions in (row for example in examples for row in example.rows):
            if positions and _in_common(prefix, ids) >= min(positions):  # The token before is needed for its output.
                prefix = prefix[: min(positions) - 1]
        yield prefix, parts


def _in_common(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, first, second)))


def split_among(examples: Sequence[E], processes: int, shared: bool) -> list[list[E]]:
    """Whole groups for each of several processes: the one with most tokens first, to the process that has fewest."""
    groups = [list(members) for _, members in groupby(examples, key=lambda example: example.group)]
    costs = [Cost(shared).add(group) for group in groups]
    result: list[list[E]] = [[] for _ in range(processes)]
    loads = [0] * processes
    for cost, group in sorted(zip(costs, groups, strict=True), key=lambda pair: -pair[0]):
        rank = loads.index(min(loads))
        result[rank] += group
        loads[rank] += cost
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
