"""Watching torch's calls for what would stall or break a GPU, and for the memory that a backward pass keeps."""

import inspect
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

COPIES = {"_to_copy", "copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# These give the host a value, or a tensor whose shape depends on values.
READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}


class MixedDevices(Exception):
    """One call was given tensors of the host and of a device."""


class DeviceWatch(TorchDispatchMode):
    """Within it, `waits` counts by source line each time that the host waits for a device, and mixing them raises."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.waits: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if torch.is_inference_mode_enabled() and func._can_decompose():  # There `item` and `to` arrive whole.
            with self:
                return func.decompose(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_device = any(not tensor.is_cpu for tensor in tensors)
        on_host = any(tensor.is_cpu and tensor.ndim for tensor in tensors)  # A scalar goes along as an argument.
        if name in COPIES:
            waits = _copy_waits(name, args, kwargs)
        elif name in INDEXING and not args[0].is_cpu:
            waits = any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
        elif on_device and on_host:
            raise MixedDevices(f"{func} at {self._caller()} has tensors on the host and on a device.")
        else:  # `lift_fresh` is `torch.tensor(values, device=...)`.
            waits = on_device and (name in READS or name == "lift_fresh")
        if waits:
            self.waits[self._caller()] += 1
        return self.run(func, args, kwargs)

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _caller(self) -> str:
        """The innermost line outside torch and the watch."""
        own = (str(Path(torch.__file__).parent), __file__, inspect.getfile(type(self)))
        places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
        return next(f"{Path(file).name}:{line}" for file, line in places if not file.startswith(own))


def _copy_waits(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if name == "copy_":
        source, to_host, non_blocking = args[1], args[0].is_cpu, any(args[2:])
    else:
        source, non_blocking = args[0], kwargs.get("non_blocking", False)
        to_host = (kwargs.get("device") or source.device).type == "cpu"
    return bool(source.is_cpu != to_host and (to_host or not non_blocking))


def saved_bytes(forward: Callable[[], Tensor], weights: Iterable[Tensor]) -> int:
    """The bytes that `forward` keeps for its backward pass, apart from `weights`."""
    saved: list[Any] = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor.untyped_storage())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    return sum(storage.nbytes() for storage in set(saved) - {weight.untyped_storage() for weight in weights})
