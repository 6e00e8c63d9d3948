"""Tasks made from seeds. Stored runs depend on these streams."""

import random
from collections.abc import Iterable
from itertools import pairwise, product

from grpoctl import Split, Task, content_id

from .tools import TOOLS

SIZES = {"train": 1200, "val": 120, "test": 240}  # For each difficulty.
NOUNS = {
    "matrix_transpose": ("transpose", "transposed matrix"),
    "matrix_cofactor": ("cofactor matrix", "matrix of cofactors"),
    "determinant": ("determinant",),
    "matrix_trace": ("trace", "sum of the diagonal"),
    "frobenius_norm": ("Frobenius norm",),
    "matrix_rank": ("rank",),
}
NESTED = (
    "What is {nested} {matrix}?",
    "Find {nested} A = {matrix}.",
    "Let M = {matrix}. Compute {nested} M.",
    "Given the matrix {matrix}, work out {nested} this matrix.",
)
IN_ORDER = (
    "Start from {matrix}. Take {in_order}. What do you get?",
    "Here is a matrix: {matrix}. Calculate {in_order}.",
)


def generated_tasks(split: Split, lengths: Iterable[int]) -> list[Task]:
    """Difficulties and last tools take turns, so that the first few tasks are a fair sample too."""
    levels = [_level(split, calls) for calls in lengths]
    return [task for alike in zip(*levels, strict=True) for task in alike]


def _level(split: Split, calls: int) -> list[Task]:
    stream = random.Random(f"linalg {split} {calls}")
    chains = [_chains(last, calls) for last in TOOLS]
    tasks: dict[str, Task] = {}
    while len(tasks) < SIZES[split]:
        chain = stream.choice(chains[len(tasks) % len(chains)])
        matrix = _matrix(stream, split, any_rank=chain[-1] == "matrix_rank")
        data = {"query": _query(stream, matrix, chain), "matrix": matrix, "chain": chain}
        name = content_id(matrix, chain)
        tasks.setdefault(name, Task(name, data, difficulty=calls))
    return list(tasks.values())


def _chains(last: str, calls: int) -> list[list[str]]:
    """Only two tools give a matrix for the next one. No tool follows itself."""
    chains = [[*first, last] for first in product(("matrix_transpose", "matrix_cofactor"), repeat=calls - 1)]
    return [chain for chain in chains if all(one != other for one, other in pairwise(chain))]


def _matrix(stream: random.Random, split: Split, any_rank: bool) -> list[list[int]]:
    """A matrix belongs to one split, whatever is asked about it."""
    side = stream.choice((2, 3))
    free = stream.randint(1, side) if any_rank or stream.random() < 0.15 else side
    while True:
        rows = [[stream.randint(-9, 9) for _ in range(side)] for _ in range(free)]
        for _ in range(side - free):
            weights = [stream.choice((-3, -2, -1, 1, 2, 3)) for _ in range(free)]
            rows.append([sum(weights[i] * rows[i][j] for i in range(free)) for j in range(side)])
        stream.shuffle(rows)
        if {0: "test", 1: "val"}.get(int(content_id(rows), 16) % 5, "train") == split:
            return rows


def _query(stream: random.Random, matrix: list[list[int]], chain: list[str]) -> str:
    nouns = [stream.choice(NOUNS[name]) for name in chain]
    return stream.choice(NESTED + IN_ORDER).format(
        matrix=matrix,
        nested=" ".join(f"the {noun} of" for noun in reversed(nouns)),
        in_order=", then ".join([f"its {nouns[0]}", *(f"the {noun} of that" for noun in nouns[1:])]),
    )
