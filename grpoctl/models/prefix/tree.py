"""A prefix tree of tokens, in which each distinct prefix is one node, and the attention that its nodes need."""

from collections.abc import Container, Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# A dense mask over a whole group costs the square of its length, so attention goes block by block: short branches
# share a block, to save calls, and long ones are cut up, to bound the mask and skip most of its empty half.
MERGE_UP_TO = 128
CUT_AT = 256


@dataclass(frozen=True)
class Branch:
    """The nodes `start` to `stop`, each the child of the one before, below `ancestors`."""

    ancestors: NDArray[np.int64]
    start: int
    stop: int


@dataclass(frozen=True)
class Block:
    """The next `queries` nodes attend to the nodes `keys` where `mask` [queries, keys] is set. No mask: causally."""

    queries: int
    keys: slice | NDArray[np.int64]
    mask: NDArray[np.bool_] | None


class PrefixTree:
    """A trie of tokens. Nodes are numbered in the order they were added, so a parent comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._fresh: list[Branch] = []

    def __len__(self) -> int:
        return len(self.tokens)

    def find(self, ids: Sequence[int], below: int = -1) -> list[int]:
        """The nodes of the longest prefix of `ids` that the tree holds."""
        nodes = []
        for token in ids:
            below = self._children.get((below, token), -1)
            if below < 0:
                break
            nodes.append(below)
        return nodes

    def extend(self, path: MutableSequence[int], ids: Sequence[int], resumable: Container[int] | None = None) -> None:
        """Lengthen `path`, in place, by the nodes of `ids`, adding those that are new.

        Recurrent layers can go on only from the `resumable` ones among the nodes that were taken. What the tree holds
        of `ids` after the last of those is added a second time, and is found in place of the first.
        """
        known = self.find(ids, path[-1] if path else -1)
        shared, taken = len(known), self._fresh[0].start if self._fresh else len(self)
        while resumable is not None and shared and known[shared - 1] < taken and known[shared - 1] not in resumable:
            shared -= 1
        path.extend(known[:shared])
        self._add(path, ids[shared : len(known)])  # A branch of its own, so that this time there is a fork.
        self._add(path, ids[len(known) :])

    def _add(self, path: MutableSequence[int], ids: Sequence[int]) -> None:
        if ids:
            self._fresh.append(Branch(np.array(path, dtype=np.int64), len(self), len(self) + len(ids)))
        for token in ids:
            node = self._children[path[-1] if path else -1, token] = len(self)
            self.tokens.append(token)
            self.depths.append(len(path))
            path.append(node)

    def walk(self) -> tuple[list[int], list[int]]:
        """When a depth-first walk enters each node, and when it has left all below it."""
        parents = [parent for parent, _ in self._children]  # In the order of the nodes.
        sizes = [1] * (len(self) + 1)  # The last place is for the root, -1.
        for node in reversed(range(len(self))):
            sizes[parents[node]] += sizes[node]
        enter, free = [], [0] * (len(self) + 1)
        for node, parent in enumerate(parents):
            enter.append(free[parent])
            free[parent] += sizes[node]
            free[node] = enter[node] + 1
        return enter, [time + size for time, size in zip(enter, sizes, strict=False)]

    def take_branches(self) -> list[Branch]:
        """The nodes added since the last call, in their order."""
        branches, self._fresh = self._fresh, []
        return branches


def blocks_of(branches: Iterable[Branch], window: int | None, causal: bool) -> list[Block]:
    """A node sees the last `window` nodes of its path. With `causal`, a block that needs no mask has none."""

    def unmasked(branch: Branch) -> bool:
        return causal and not len(branch.ancestors) and not (window and branch.stop - branch.start > window)

    runs: list[list[Branch]] = []
    for branch in (piece for whole in branches for piece in ([whole] if unmasked(whole) else _cut(whole))):
        if runs and branch.stop - runs[-1][0].start <= MERGE_UP_TO:
            runs[-1].append(branch)
        else:
            runs.append([branch])
    return [
        _block_of([one, *more], window)
        if more or not unmasked(one)
        else Block(one.stop - one.start, slice(one.start, one.stop), None)
        for one, *more in runs
    ]


def _cut(branch: Branch) -> Iterator[Branch]:
    for start in range(branch.start, branch.stop, CUT_AT):
        ancestors = np.concatenate([branch.ancestors, np.arange(branch.start, start)])
        yield Branch(ancestors, start, min(start + CUT_AT, branch.stop))


def _block_of(branches: list[Branch], window: int | None) -> Block:
    first, stop = branches[0].start, branches[-1].stop
    mask = np.zeros((stop - first, stop), dtype=bool)
    for branch in branches:
        rows = mask[branch.start - first : branch.stop - first]
        own = np.tri(len(rows), dtype=bool)
        if window:
            seen = branch.ancestors[-window:]
            rows[:, seen] = ~np.tri(len(rows), len(seen), len(seen) - window, dtype=bool)
            own &= ~np.tri(len(rows), k=-window, dtype=bool)
        else:
            rows[:, branch.ancestors] = True
        rows[:, branch.start : branch.stop] = own
    keys = np.flatnonzero(mask.any(axis=0))
    if len(keys) > 0.7 * (stop - keys[0]):  # Reading a few keys in vain is cheaper than copying the rest.
        return Block(stop - first, slice(int(keys[0]), stop), mask[:, keys[0] :])
    return Block(stop - first, keys, mask[:, keys])
