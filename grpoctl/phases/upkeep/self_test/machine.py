"""The checks of the device itself."""

import os
import platform
from typing import Any

import psutil
import torch

from ....session.settings.device import default_dtype, device_for, unusable_gpu
from .checks import Outcome, gb


def describe(wanted: str) -> Outcome:
    """Find the device. The other checks are planned from these figures."""
    device, host = device_for(wanted), psutil.virtual_memory().total
    figures: dict[str, Any] = {
        "device": device,
        "dtype": default_dtype(device),
        "system": platform.platform(),
        "python": platform.python_version(),
        "cpus": os.cpu_count(),
        "host_bytes": host,
    }
    detail = f"{device}; {os.cpu_count()} CPUs, {gb(host)}"
    if device == "cuda":
        gpu, (free, total) = torch.cuda.get_device_properties(0), torch.cuda.mem_get_info()
        figures |= {"gpu": gpu.name, "capability": f"{gpu.major}.{gpu.minor}", "gpu_bytes": total, "free_bytes": free}
        figures["runtime"] = torch.version.cuda or torch.version.hip
        detail = f"{gpu.name}, {gb(free)} free of {gb(total)}; {detail}"
    if wanted == "auto" and (cause := unusable_gpu()):
        return Outcome("problem", cause, figures)
    return Outcome("ok", detail, figures)


def against_the_cpu(device: str) -> Outcome:
    from ....models.devices.proof import obstacle_to_training

    torch.compiler.reset()
    if obstacle := obstacle_to_training(device):
        return Outcome("problem", f"On {device}, {obstacle}.")
    return Outcome("ok", "log-probs, gradient and AdamW's step agree")
