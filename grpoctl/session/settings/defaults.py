"""The settings whose defaults depend on others."""

import warnings

from ...core.errors import UsageError
from ...core.layers import (
    Layer,
)
from ...core.progress import log
from ...core.settings import Settings
from ...registry.runs import TRAINING_KINDS
from ..origins.references import Reference
from .device import default_dtype, unusable_gpu
from .sampling import settled_sampler

DEFAULT_MODELS = {"cpu": "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda": "Qwen/Qwen2.5-1.5B-Instruct"}


def decided(settings: Settings, kind: str, start: Reference, device: str) -> Layer:
    layer: Layer = {"model.device": device, "model.adapter": start.exact, **_model(settings, start, device)}
    layer |= {} if kind == "train" else {"distill.source": None}
    layer |= settled_sampler(settings, device)
    if settings.model.loader == "unsloth" and device != "cuda":
        raise UsageError(f"Unsloth needs a GPU with CUDA, and this run is on {device}. Use --loader transformers.")
    if settings.model.device == "auto" and not settings.rollout.policy and (fault := unusable_gpu()):
        log.warning(f"Running on the CPU. {fault}")
    if settings.model.dtype == "auto":
        layer["model.dtype"] = default_dtype(device)
    if kind in TRAINING_KINDS:
        layer["train.learning_rate"] = settings.train.learning_rate or (1e-4 if settings.lora.enabled else 1e-6)
    if kind == "train" and settings.train.guard is None:  # Not as the default, which older stored runs would get too.
        layer["train.guard"] = True
    if kind == "train" and settings.grpo.beta is None:
        layer["grpo.beta"] = 0.04 if start.folder and not settings.distill.share else 0.0
    return layer


def _model(settings: Settings, start: Reference, device: str) -> Layer:
    config = start.adapter_config or {}
    name, base = settings.model.name, config.get("base_model_name_or_path")
    if settings.rollout.policy:
        return {"model.name": None}
    if name and base and name != base:
        warnings.warn(f"The adapter was trained on {base}, and is used on {name}.", stacklevel=1)
    if name:
        return {}
    if base:
        log.info(f"No model was named: using the adapter's base, {base}.")
        return {"model.name": base, "model.revision": settings.model.revision or config.get("revision")}
    if config:
        raise UsageError(f"The adapter {start.exact} does not name its base model. Give it with --model.")
    default = DEFAULT_MODELS["cuda" if device == "cuda" else "cpu"]
    log.info(f"No model was named: using {default}.")
    return {"model.name": default}
