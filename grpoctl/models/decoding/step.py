"""One decoding step as a function of tensors alone, which compiles as one graph around the model's own layers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..prefix.scoring import Scoring
from .plain import HIDDEN
from .pool import SCRATCH

# Sizes are padded to these times a power of two, since each needs a CUDA graph of its own.
MIN_ROWS = 8
MIN_LENGTH = 256
# Rows times length. More would outgrow the 32-bit indices of the compiled kernels, and so compile them anew.
MAX_TABLE = 2**18

Node = tuple[int, NDArray[np.int64]]
"""A new node's token, and the slots of its path, which end with its own."""


def batches(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """The nodes for each step, which is one step unless paths are long. No node comes before its ancestors."""
    batch: list[Node] = []
    for node in sorted(nodes, key=lambda node: len(node[1])):
        table = _padded(len(batch) + 1, MIN_ROWS) * _padded(len(node[1]), MIN_LENGTH)
        if table > MAX_TABLE and len(batch) >= MIN_ROWS:
            yield batch
            batch = []
        batch.append(node)
    yield batch


def lay_out(nodes: Sequence[Node]) -> NDArray[np.int64]:
    """The step's input [rows, 2 + length]: each row's token, its position, and its path padded with its own slot."""
    rows, length = _padded(len(nodes), MIN_ROWS), _padded(max(len(path) for _, path in nodes), MIN_LENGTH)
    inputs = np.full((rows, 2 + length), SCRATCH, dtype=np.int64)
    for row, (token, path) in zip(inputs, nodes, strict=False):
        row[:2] = token, len(path) - 1
        row[2 : 2 + len(path)] = path
        row[2 + len(path) :] = path[-1]
    return inputs


def _padded(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def step(body: Any, mask: Tensor, inputs: Tensor, pool: dict[object, Tensor]) -> None:
    """Compute the nodes of `lay_out` into the pool. It has no result for a CUDA graph's next replay to spoil."""
    paths = Paths(inputs[:, 1], inputs[:, 2:], pool)
    output = body(
        input_ids=inputs[None, :, 0],
        position_ids=inputs[None, :, 1],
        attention_mask=mask,
        use_cache=False,
        new_nodes=[paths],
    )
    pool[HIDDEN][paths.slots] = output.last_hidden_state[0]


class Paths:
    """Takes the place of `NewNodes` in the model's attention: each row attends to its own path through the pool."""

    def __init__(self, positions: Tensor, table: Tensor, pool: dict[object, Tensor]) -> None:
        self.size, self.slots = table.shape[0], table[:, -1]
        self._table, self._pool, self._calls = table, pool, 0
        self._distances = positions[:, None] - torch.arange(table.shape[1], device=table.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> list[Tensor]:
        """Tensors [1, heads, rows, width] in, [1, rows, heads, width] out.

        These are products and sums, not SDPA, because the compiler fuses the look-ups into them. SDPA would need a
        copy of every row's keys and values, which for long contexts is gigabytes in each layer.
        """
        keys, values = self._read("key", key), self._read("value", value)  # [key heads, 1, rows, length, width]
        self._calls += 1
        queries = query[0].unflatten(0, (key.shape[1], -1)).float()  # [key heads, group, rows, width]
        hidden = self._distances < 0
        if scoring.window:
            hidden = hidden | (self._distances >= scoring.window)
        products = (queries[..., None, :] * keys).sum(-1)
        weights = scoring.weights(products.flatten(0, 1)[None], query.shape[-1], hidden).view(products.shape)
        return [(weights[..., None] * values).sum(-2).flatten(0, 1).transpose(0, 1)[None].to(value.dtype)]

    def _read(self, kind: str, new: Tensor) -> Tensor:
        kept = self._pool[self._calls, kind]
        kept[:, :, self.slots] = new
        return kept[0][:, self._table][:, None].float()
