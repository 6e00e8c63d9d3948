"""FSDP2: each process holds a shard of the decoder layers, and gathers one layer at a time.

The embeddings, the head, any LoRA and any vision tower stay whole in every process. They are small, and the head and
the tower are called a varying number of times, which sharded weights would not allow.
"""

from typing import Any

from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ..core.errors import UsageError
from .base import body, text_body


def shard(model: Any, device: str, processes: int) -> None:
    """Shard the layers among the processes. The model comes on the CPU, so that no device ever holds all of it."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layers = [module for module in text_body(model).modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise UsageError(f"{type(model).__name__} has no layers that FSDP2 can shard. Use --set train.sharding=ddp.")
    shared = {p for layer in layers for name, p in layer.named_parameters() if "lora_" not in name}
    whole = set(model.parameters()) - shared
    for tensor in [*whole, *model.buffers()]:
        tensor.data = tensor.data.to(device)
    mesh = init_device_mesh(device, (processes,))
    for module in [*layers, body(model)]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
        module.set_gradient_divide_factor(1.0)  # A token's weight already comes from the whole step.
        module.set_force_sum_reduction_for_comms(True)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def own_part(tensor: Any) -> Tensor:
    """This process's shard of a tensor, as a view."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return part


def joined(part: Tensor, like: Any) -> Tensor:
    """All of a tensor that is sharded as `like` is, on the first process's CPU. The others get an empty one.

    Every process must call this.
    """
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor

    spread = DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
    whole = spread.full_tensor()
    return whole.cpu() if like.device_mesh.get_local_rank() == 0 else whole.new_empty(0, device="cpu")


def share_of(whole: Tensor, like: Any) -> Tensor:
    """This process's shard of a tensor, as `like` is sharded."""
    if not is_sharded(like):
        return whole
    pieces = whole.chunk(like.device_mesh.size())
    place: int = like.device_mesh.get_local_rank()
    return pieces[place] if place < len(pieces) else whole[:0]
