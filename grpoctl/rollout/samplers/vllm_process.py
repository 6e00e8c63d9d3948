"""A vLLM server of our own, on loopback. It ends with this process, however that ends."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ...core.errors import RunError, UsageError
from ...core.progress import log
from ...core.scrubbing import scrubbed_error
from ...core.settings import ModelSettings, SamplerSettings
from .servers import Unreachable, Vllm

RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # For sleeping, and for reloading all weights.
}
# Our end of the pipe closes even on kill -9, upon which the watcher ends the server's whole process group.
WATCHED = 'exec 3<&0; (read -r _ <&3; kill -TERM 0) & exec "$@" </dev/null 3<&-'
CURES = "If it lacks memory, lower rollout.max_context or give it sampler.devices. Or --set sampler.kind=local"
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


def find_vllm(settings: SamplerSettings) -> str | None:
    name = settings.command or "vllm"
    return shutil.which(name, path=str(Path(sys.executable).parent)) or shutil.which(name)


def sleeps(settings: SamplerSettings, model: ModelSettings) -> bool:
    return model.device == "cuda" and not settings.devices


def arguments(
    settings: SamplerSettings, model: ModelSettings, context: int | None, rank: int, room: float
) -> list[str]:
    """vLLM's command line. `rank` is 0 without an adapter, and `room` is the share of the GPU that is free.

    vLLM starts only if one whole `context` fits its cache. With None, it takes as much of the model's as does.
    """
    if rank > RANKS[-1]:
        raise UsageError(f"vLLM serves adapters of rank up to {RANKS[-1]}, not {rank}. Use --sampler local.")
    options: dict[str, object] = {
        "--revision": model.revision,
        "--dtype": DTYPES[model.dtype],
        "--max-model-len": context or "auto",
        "--generation-config": "vllm",
        "--logprobs-mode": "processed_logprobs",
        "--tensor-parallel-size": settings.tensor_parallel_size,
        "--max-lora-rank": next(allowed for allowed in RANKS if allowed >= rank) if rank else None,
    }
    free = 1.0 if settings.devices else room - 0.1
    if model.device == "cuda" or settings.gpu_memory_utilization:
        options["--gpu-memory-utilization"] = settings.gpu_memory_utilization or round(min(0.9, max(free, 0.05)), 2)
    flags = {
        "--enable-lora": rank,
        "--enable-sleep-mode": sleeps(settings, model),
        "--trust-remote-code": model.trust_remote_code,
        "--enforce-eager": model.device != "cuda",
    }
    words = [str(word) for flag, value in options.items() if value is not None for word in (flag, value)]
    return ["serve", model.name or "", *words, *(flag for flag, on in flags.items() if on), *settings.arguments]


@contextmanager
def running_vllm(settings: SamplerSettings, words: list[str], log_file: Path) -> Iterator[Vllm]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {key: value for key, value in os.environ.items() if not key.startswith(LAUNCHER_VARIABLES)}
    environment |= ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if settings.devices:
        environment["CUDA_VISIBLE_DEVICES"] = _physical(settings.devices)
    command = [find_vllm(settings) or "vllm", *words, "--host", "127.0.0.1", "--port", str(port)]
    log.info(f"Starting vLLM. Its log is {log_file}.")
    reading, writing = os.pipe()
    copier = threading.Thread(target=_copy_log, args=(reading, log_file.open("wb", buffering=0)), daemon=True)
    copier.start()
    with os.fdopen(writing, "wb") as output:
        process = subprocess.Popen(
            ["sh", "-c", WATCHED, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
    server = Vllm(f"http://127.0.0.1:{port}", settings.timeout)
    try:
        if started := _started(server, process, settings.timeout):
            yield server
    finally:
        server.close()
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=15)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        copier.join(timeout=5)
    if not started:
        raise _failure(log_file)


def _copy_log(descriptor: int, log_file: IO[bytes]) -> None:
    """Copy vLLM's output without secrets. It logs its arguments, a key among them."""
    with os.fdopen(descriptor, errors="replace") as lines, log_file:
        for line in lines:
            with suppress(OSError):  # On a full disk, reading must go on, or the server would block.
                log_file.write(scrubbed_error(line).encode())


def _physical(devices: list[int]) -> str:
    """CUDA_VISIBLE_DEVICES for `devices`, which count within this process's own GPUs, as torch's do."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = given.split(",") if given else list(map(str, range(max(devices) + 1)))
    if max(devices) >= len(names):
        raise UsageError(f"sampler.devices counts from 0 within CUDA_VISIBLE_DEVICES, which has {len(names)} GPUs.")
    return ",".join(names[device] for device in devices)


def _started(server: Vllm, process: subprocess.Popen[bytes], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(Unreachable):
            server.call("/health")
            return True
        time.sleep(0.25)
    return False


def _failure(log_file: Path) -> RunError:
    lines = log_file.read_text(errors="replace").strip().splitlines() or [""]
    cause = next((line for line in lines if "Error: " in line), lines[-1])
    return RunError(f"vLLM did not start: {cause:.400}\nSee {log_file}. {CURES}")


def put_to_sleep(server: Vllm) -> None:
    """Free a GPU that is shared with the learner. Asleep, the server keeps its weights in the host's memory."""
    server.call("/sleep?level=1", {})


@contextmanager
def awake(server: Vllm) -> Iterator[None]:
    import torch

    torch.cuda.empty_cache()
    if json.loads(server.call("/is_sleeping"))["is_sleeping"]:
        server.call("/wake_up", {})
    yield
    put_to_sleep(server)
