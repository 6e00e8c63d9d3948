"""Which device a run uses. Importing torch takes seconds, so that waits for a sign of a GPU."""

import os
import platform
import sys
from functools import cache
from pathlib import Path

from ...core.errors import UsageError
from ...core.progress import log
from ..launch import launched

NVIDIA_DRIVERS = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1"))
AMD_DRIVER, WSL_GPU = Path("/dev/kfd"), Path("/dev/dxg")
INSTALL = "Run pip uninstall torch, then install a {} build as https://pytorch.org/get-started/locally shows."


def device_for(wanted: str, quantised: bool = False) -> str:
    """The device that `model.device` stands for here. One that was named must be there."""
    if wanted in ("auto", "cuda") and _has_cuda():
        return "cuda"
    if wanted == "cuda":
        cure = unusable_gpu() or "A new run takes --set model.device=cpu."
        raise UsageError(f"model.device is cuda, but torch finds no GPU. {cure}")
    if wanted == "mps" and (obstacle := _obstacle_to_mps()):
        raise UsageError(f"model.device is mps, but {obstacle}. A new run takes --set model.device=cpu.")
    if wanted == "auto" and _is_apple_silicon() and not quantised:
        if not (obstacle := _obstacle_to_mps()):
            return "mps"
        log.warning(f"Apple's GPU is not used, because {obstacle}. Running on the CPU.")
    return "mps" if wanted == "mps" else "cpu"


def unusable_gpu() -> str | None:
    """Where the machine has a GPU that torch cannot use: the cause and the cure."""
    nvidia = any(driver.exists() for driver in NVIDIA_DRIVERS)
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not (nvidia or AMD_DRIVER.exists()) or _has_cuda():
        return None
    import torch

    maker, build, built = ("NVIDIA", "CUDA", torch.version.cuda) if nvidia else ("AMD", "ROCm", torch.version.hip)
    found = f"This machine has an {maker} driver, but torch {torch.__version__}"
    if not built:
        return f"{found} was built without {build}. {INSTALL.format(build)}"
    return f"{found} finds no GPU. Update the driver to one for {build} {built}, and check CUDA_VISIBLE_DEVICES."


def default_dtype(device: str) -> str:
    if device != "cuda":
        return "fp32"
    import torch

    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _has_cuda() -> bool:
    if not any(sign.exists() for sign in (*NVIDIA_DRIVERS, AMD_DRIVER, WSL_GPU)):
        return False
    import torch

    return torch.cuda.is_available()


def _is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


@cache
def _obstacle_to_mps() -> str | None:
    if launched():
        return "several processes cannot share it"
    import torch

    if not torch.backends.mps.is_available():
        return "torch does not find it"
    from ...models.devices.proof import obstacle_to_training

    return obstacle_to_training("mps")
