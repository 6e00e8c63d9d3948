"""Putting LoRA adapters on a model, and saving them as one adapter that stock PEFT loads."""

import copy
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..core.errors import UsageError
from ..core.settings import LoraSettings
from .base import Base
from .targets import lora_config

TRAINED = "default"
FROZEN = "start"


def attach(model: Any, start: Path | None, settings: LoraSettings | None) -> Any:
    """Inject the adapter in `start`, a new one, or both, and give the PEFT model. Without `settings` nothing trains."""
    if start is None:
        assert settings is not None
        return get_peft_model(model, lora_config(model, settings))
    if settings is None or not settings.stack:
        return _load(model, start, TRAINED, trainable=settings is not None, dropout=settings.dropout if settings else 0)
    new = lora_config(model, settings)
    wrapped = _load(model, start, FROZEN, trainable=False, dropout=0)
    wrapped.add_adapter(TRAINED, new)
    wrapped.base_model.set_adapter([FROZEN, TRAINED])
    for name, parameter in wrapped.named_parameters():
        parameter.requires_grad_(f".{TRAINED}." in name)
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return wrapped


def _load(model: Any, folder: Path, name: str, trainable: bool, dropout: float) -> Any:
    config = LoraConfig.from_pretrained(folder)
    config.inference_mode, config.lora_dropout, config.base_model_name_or_path = not trainable, dropout, None
    try:
        with warnings.catch_warnings(action="ignore"):  # PEFT only warns of the faults that are errors below.
            wrapped = get_peft_model(model, config, adapter_name=name)
            result = wrapped.load_adapter(str(folder), name, is_trainable=trainable, torch_device=str(model.device))
    except (ValueError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UsageError(f"The adapter in {folder} does not fit the model: {cause}") from error
    if result.unexpected_keys or result.missing_keys:
        raise UsageError(
            f"The adapter in {folder} does not fit the model: {len(result.unexpected_keys)} of its weights match no "
            f"layer and {len(result.missing_keys)} are missing, such as "
            f"{[*result.unexpected_keys, *result.missing_keys][0]}. Give --model the base that it was trained on."
        )
    return wrapped


def save_adapter(wrapped: Any, base: Base, folder: Path) -> None:
    """Write one adapter that gives the policy on the base, however many are active."""
    config, weights = _joined(wrapped) if FROZEN in wrapped.peft_config else _single(wrapped, TRAINED)
    config.base_model_name_or_path, config.revision, config.inference_mode = base.name, base.revision, True
    fields = {key: sorted(value) if isinstance(value, set) else value for key, value in config.to_dict().items()}
    (folder / "adapter_config.json").write_text(json.dumps(fields, indent=2, sort_keys=True))
    tensors = {key: value.detach().cpu().contiguous().clone() for key, value in weights.items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def _single(wrapped: Any, name: str) -> tuple[Any, dict[str, Tensor]]:
    weights = get_peft_model_state_dict(wrapped, adapter_name=name, save_embedding_layers=False)
    return copy.deepcopy(wrapped.peft_config[name]), weights


def _joined(wrapped: Any) -> tuple[Any, dict[str, Tensor]]:
    """s1 B1 A1 + s2 B2 A2 = [s1 B1, s2 B2] [A1; A2]: one adapter of scale 1, padded with zeros to a single rank."""
    pairs: dict[str, tuple[Tensor, Tensor]] = {}
    for path, layer in wrapped.named_modules():
        if names := [name for name in (FROZEN, TRAINED) if name in getattr(layer, "lora_A", ())]:
            pairs[path] = (
                torch.cat([layer.lora_A[name].weight.float() for name in names]),
                torch.cat([layer.lora_B[name].weight.float() * layer.scaling[name] for name in names], dim=1),
            )
    rank = max(len(a) for a, _ in pairs.values())
    weights = {}
    for path, (a, b) in pairs.items():
        weights[f"{path}.lora_A.weight"] = torch.nn.functional.pad(a, (0, 0, 0, rank - len(a)))
        weights[f"{path}.lora_B.weight"] = torch.nn.functional.pad(b, (0, rank - len(a)))
    config = copy.deepcopy(wrapped.peft_config[TRAINED])
    config.r, config.lora_alpha, config.use_rslora = rank, rank, False
    routers = {name.removesuffix(".weight") for name in config.target_parameters or ()}
    config.target_modules = {path.removeprefix("base_model.model.") for path in pairs} - routers
    return config, weights
