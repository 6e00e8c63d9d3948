"""One flat cache for all trees, in which each node has a slot. It lets one step of fixed shapes reach them all."""

from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..prefix.states import States
from ..transfer import send

SCRATCH = 0  # The slot that padding writes to.
FIRST_SIZE = 1024


class Pool:
    """Tensors [..., slots, width] by name, each made when it is first written. They move when `size` changes."""

    def __init__(self, size: int = FIRST_SIZE) -> None:
        self.size = size
        self.tensors: dict[object, Tensor] = {}
        self.stores: WeakSet[PoolStore] = WeakSet()
        self._free = self._unused()

    def take(self, count: int) -> NDArray[np.int64]:
        """Give free slots, among them those of stores that are gone. If there are too few, the pool grows."""
        if len(self._free) < count:
            self._free = self._unused()
        if len(self._free) < count:
            self._resize((self.size + count - len(self._free)) * 5 // 4)
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def write(self, name: object, slots: Tensor, new: Tensor) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = new.new_empty((*new.shape[:-2], self.size, new.shape[-1]))
        return self.tensors[name].index_copy_(-2, slots, new)

    def _unused(self) -> NDArray[np.int64]:
        unused = np.arange(self.size) != SCRATCH
        for store in self.stores:
            unused[store.slots] = False
        return np.flatnonzero(unused)

    def _resize(self, size: int) -> None:
        for name, kept in self.tensors.items():  # One at a time, so that only one is ever held twice.
            self.tensors[name] = torch.nn.functional.pad(kept, (0, 0, 0, size - self.size))
        self.size = size
        self._free = self._unused()


class PoolStore:
    """One tree's part of a pool. Node number n is in `slots[n]`."""

    def __init__(self, pool: Pool) -> None:
        self.slots: NDArray[np.int64] = np.zeros(0, dtype=np.int64)
        self.states = States()
        self._pool = pool
        self._index: Tensor | None = None
        pool.stores.add(self)

    def add(self, count: int) -> None:
        """Take slots for the next nodes, before any of them is appended."""
        self.slots, self._index = np.concatenate([self.slots, self._pool.take(count)]), None

    def append(self, name: object, start: int, new: Tensor) -> Tensor:
        if self._index is None:
            self._index = send(self.slots, new.device)
        kept = self._pool.write(name, self._index[start:], new)
        return kept.index_select(-2, self._index) if start else new
