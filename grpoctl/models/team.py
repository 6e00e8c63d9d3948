"""The processes that `torchrun` or `accelerate launch` started. Alone, a process is a team of one."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# The others wait for the first process while it plays episodes, which can take any time.
TIMEOUT = timedelta(days=7)


class Team:
    def __init__(self) -> None:
        self.rank, self.size, self._group = 0, 1, None

    def join(self) -> None:
        from accelerate import PartialState

        state = PartialState(cpu=not torch.cuda.is_available(), timeout=TIMEOUT)
        self.rank, self.size = state.process_index, state.num_processes
        self._group = dist.new_group(backend="gloo", timeout=TIMEOUT)

    def broadcast(self, value: Any = None) -> Any:
        """Give every process the first one's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, self._group)
        return values[0]

    def gather(self, value: T) -> list[T]:
        """Give every process the values of all."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Make each tensor its sum over the processes."""
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors] if self.size > 1 else []:
            work.wait()
