"""The `meta` device as a stand-in for a GPU: its tensors have shapes and no values, and it is not the host."""

import contextlib
from unittest import mock

import torch
from rollout.rig import LAYERS
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from grpoctl.core.settings import LoraSettings, ModelSettings
from grpoctl.models.base import describe_base, load_weights
from grpoctl.models.devices.watch import DeviceWatch
from grpoctl.models.policy import Policy

aten = torch.ops.aten


class MetaWatch(DeviceWatch):
    """Answers the host's reads with 0 or True, and refuses float64 as Apple's GPU does."""

    def run(self, func, args, kwargs):
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return True if args[0].dtype == torch.bool else torch.zeros((), dtype=args[0].dtype).item()
        if func is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if func is aten.copy_.default and args[0].is_cpu and args[1].is_meta:
            return args[0].zero_()
        result = func(*args, **kwargs)
        assert not any(torch.is_tensor(t) and t.is_meta and t.dtype == torch.float64 for t in tree_leaves(result)), func
        return result


class FromTheHost(TorchFunctionMode):
    """On `meta`, torch makes a tensor of a list without the copy that a GPU needs. This puts that back."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs | {"device": None}).to("meta")
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = (args[0], tuple(torch.tensor(i) if isinstance(i, list) else i for i in index), *args[2:])
        return func(*args, **kwargs)


@contextlib.contextmanager
def watching(free=80e9):
    """Gives the count of the host's waits, by source line."""
    with (
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
        mock.patch("grpoctl.learning.budget.free_memory", lambda _: int(free)),
        FromTheHost(),
        MetaWatch() as watch,
    ):
        yield watch.waits


def on_meta(folder, share=True, lora=True, dtype="bf16"):
    """A policy that was loaded as on a GPU."""
    settings = ModelSettings(name=folder, dtype=dtype, share_prefixes=share, device="cpu")
    model = load_weights(base := describe_base(settings), settings, train_all=not lora).to("meta")
    settings = settings.model_copy(update={"device": "meta"})
    with watching(), mock.patch("grpoctl.models.policy.load_weights", return_value=model):
        policy = Policy(base, settings, None, LoraSettings(enabled=lora, r=4, targets=LAYERS))
    assert policy.network.device.type == "meta" and policy.network.shares_prefixes == share
    return policy
