"""`doctor`: auditing the machine before a long run. It makes no run and loads no weights."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from ...core.env import Context
from ...core.errors import RunError, UsageError
from ...core.mixture import longest_source
from ...core.places import home_path
from ...core.settings import ModelSettings, Settings
from ...registry.home import Home, open_home
from ...sandbox.choose import open_sandbox, remove_leftovers
from ...session.origins.distill_source import find_source
from ...session.origins.provenance import LIBRARIES, installed_version
from ...session.settings.configuration import Asked, configure
from ...session.settings.device import unusable_gpu

OPTIONAL = ("accelerate", "huggingface_hub", "vllm", "unsloth", "ray")
LOW_DISK = 5e9
PROMPT_TOKENS = OBSERVATION_TOKENS = 512

Finding = tuple[str, str]
"""`ok`, `note` or `problem`, and the details."""


def doctor(
    settings: Mapping[str, Any] | None = None, *, recipe: str | None = None, config: str | Path | None = None
) -> dict[str, Any]:
    """Audit the machine. `passed` says that none of the `checks` is a problem. `memory` is for `train` as asked."""
    with open_home(create=True) as home:
        chosen, _ = configure(home, "train", Asked(settings or {}, recipe, config))
        second = _second_model(home, chosen)
    memory: dict[str, Any] = {}
    checks = {
        "device": _device(chosen.model.device),
        "versions": _versions(),
        "sandbox": _sandbox(chosen),
        "disk": _disk(),
        "hub": _hub(),
        "memory": _memory(longest_source(chosen), second, memory),
    }
    found = [{"name": name, "status": status, "detail": detail} for name, (status, detail) in checks.items()]
    return {"passed": all(check["status"] != "problem" for check in found), "checks": found, "memory": memory or None}


def _gb(count: float) -> str:
    return f"{count / 1e9:.1f} GB"


def _device(chosen: str) -> Finding:
    import psutil
    import torch

    host = f"{os.cpu_count()} CPUs, {_gb(psutil.virtual_memory().total)}"
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    if named := [f"{gpu.name} ({_gb(gpu.total_memory)})" for gpu in gpus]:
        return "ok", f"{', '.join(named)}; {host}"
    if chosen == "mps":
        return "ok", f"Apple's GPU; {host}"
    if fault := unusable_gpu():
        return "problem" if "NVIDIA" in fault else "note", fault  # AMD's driver is also there for built-in graphics.
    return "ok", f"No GPU; {host}"


def _versions() -> Finding:
    present = {name: version for name in (*LIBRARIES, *OPTIONAL) if (version := installed_version(name))}
    if conflicts := list(_conflicts(present)):
        return "problem", "; ".join(conflicts)
    return "ok", ", ".join(f"{name} {version}" for name, version in present.items())


def _conflicts(present: Mapping[str, str]) -> Iterator[str]:
    for name in present:
        for need in map(Requirement, metadata.requires(name) or []):
            if need.marker and not need.marker.evaluate({"extra": ""}):
                continue
            version = installed_version(need.name)
            if version is None or not need.specifier.contains(version, prereleases=True):
                yield f"{name} needs {need.name}{need.specifier}, and {version or 'none'} is installed"


def _sandbox(settings: Settings) -> Finding:
    with tempfile.TemporaryDirectory() as cache:
        context = Context(Path(cache).name, Path(cache), sandbox=settings.sandbox)
        try:
            with open_sandbox(context) as sandbox:
                done = sandbox.run([sandbox.python, "-c", "import pytest"], 60)
        except (UsageError, RunError, OSError) as error:
            return "note", f"Needed only to run a policy's code. {error}"
        finally:
            remove_leftovers(context)
    return ("ok", f"Python and pytest run ({settings.sandbox.kind})") if done.status == 0 else ("note", done.output)


def _disk() -> Finding:
    free = shutil.disk_usage(home_path()).free
    return "ok" if free > LOW_DISK else "problem", f"{_gb(free)} free in {home_path()}"


def _hub() -> Finding:
    from huggingface_hub import HfApi, get_token

    if not get_token():
        return "note", "Not logged in, which `push` and gated models need: hf auth login"
    try:
        return "ok", f"Logged in as {HfApi().whoami()['name']}"
    except Exception as error:  # The client's errors share no base class.
        return "note", f"There is a token, but the Hub did not accept it ({type(error).__name__}): hf auth login"


def _second_model(home: Home, settings: Settings) -> ModelSettings | None:
    """That of `--distill-from`, unless it is on a server, or is an adapter that can share the policy's base."""
    if not settings.distill.source or settings.distill.server:
        return None
    source = find_source(home, settings.distill.source, settings.model).model
    same = (source.name, source.load_in_4bit) == (settings.model.name, settings.model.load_in_4bit)
    return None if same and settings.lora.enabled else source


def _config(model: ModelSettings) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise RunError(f"Cannot read the configuration of {model.name}: {str(error).strip().splitlines()[0]}") from None


def _memory(settings: Settings, second: ModelSettings | None, figures: dict[str, Any]) -> Finding:
    import torch

    from ...models.devices.room import total_memory
    from ...models.memory import Skeleton, estimate

    model, rollout = settings.model, settings.rollout
    try:
        config, beside = _config(model), Skeleton(_config(second), second).frozen_bytes if second else 0
    except RunError as error:
        return "note", str(error)
    longest = PROMPT_TOKENS + rollout.max_turns * (rollout.max_new_tokens + OBSERVATION_TOKENS) - OBSERVATION_TOKENS
    limit = rollout.max_context or getattr(config.get_text_config(), "max_position_embeddings", None) or longest
    longest = min(longest, limit)
    there = total_memory(torch.device(model.device))
    memory = estimate(config, settings, longest, there, beside)
    figures |= asdict(memory) | {"peak": memory.peak, "episode_tokens": longest}
    names = ("weights", "optimiser", "activations", "server" if memory.server else "cache")
    parts = ", ".join(f"{name} {_gb(getattr(memory, name))}" for name in names)
    hopeless = memory.weights + memory.optimiser > there and settings.train.sharding != "fsdp2"
    status = "problem" if hopeless else "note" if memory.peak > there else "ok"
    what = f"{model.name} beside {second.name}" if second else model.name
    detail = f"{what} needs about {_gb(memory.peak)} of {_gb(there)} at {longest} tokens an episode: {parts}"
    checkpointing = " with gradient checkpointing" if memory.gradient_checkpointing else ""
    return status, f"{detail}; micro-batches of {memory.micro_batch_tokens} tokens{checkpointing}"
