"""A device's memory: how much there is, and how running out of it shows."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from ...core.errors import RunError

# Only CUDA's caching allocator raises `OutOfMemoryError`. Apple's, the CPU's and CUDA's libraries give a message.
SIGNS = ("out of memory", "_ALLOC_FAILED", "can't allocate memory", "Invalid buffer size")


def total_memory(device: torch.device) -> int:
    """The bytes that this process may use on an idle device."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[1] * torch.cuda.get_per_process_memory_fraction(device.index))
    return torch.mps.recommended_max_memory() if device.type == "mps" else int(psutil.virtual_memory().total)


def free_memory(device: torch.device) -> int:
    """The bytes that new tensors can take, with those that torch has reserved and is not using."""
    if device.type == "cuda":
        ours = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return min(ours, total_memory(device)) - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return total_memory(device) - torch.mps.current_allocated_memory()
    return int(psutil.virtual_memory().available)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in SIGNS)


@contextmanager
def needing_memory(message: str) -> Iterator[None]:
    """Fail the run with `message` if memory runs out, for work that cannot be done with less."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise RunError(message) from error
        raise
