"""Putting LoRA adapters on a model, and saving them as one adapter that stock PEFT loads."""

import copy
import json
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..core.errors import UsageError
from ..core.settings import LoraSettings
from .base import Base
from .targets import layer_names, lora_config, target_names
from .vocabulary import check_new_tokens, resize, saved_embeddings

TRAINED = "default"
FROZEN = "start"
PREFIX = "base_model.model."
TEXT_PART = r"^model\.language_model\."
# Beside resized embeddings PEFT saves second copies of these, which it does not load.
COPIES = (".modules_to_save.weight", ".modules_to_save.bias", ".token_adapter.trainable_tokens_delta")


def attach(model: Any, start: Path | None, settings: LoraSettings | None) -> Any:
    """Inject the adapter in `start`, a new one, or both, and give the PEFT model. Without `settings` nothing trains."""
    if start is None:
        assert settings is not None
        return _reloadable(get_peft_model(model, lora_config(model, settings)))
    if settings is None or not settings.stack:
        return _load(model, start, TRAINED, trainable=settings is not None, dropout=settings.dropout if settings else 0)
    new = lora_config(model, settings)
    wrapped = _load(model, start, FROZEN, trainable=False, dropout=0)
    if wrapped.peft_config[FROZEN].target_parameters:  # PEFT reads some module names as names of fused weights.
        raise UsageError(
            f"A new LoRA cannot be joined with {start}, which adapts a router or fused experts. "
            "Continue that adapter instead: --set lora.stack=false"
        )
    wrapped.add_adapter(TRAINED, new)
    wrapped.base_model.set_adapter([FROZEN, TRAINED])
    for name, parameter in wrapped.named_parameters():
        parameter.requires_grad_(f".{TRAINED}." in name)
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return _reloadable(wrapped)


def _reloadable(wrapped: Any) -> Any:
    """Refuse a LoRA that PEFT could not load again: for some architectures it renames the weights wrongly."""
    _, weights = _single(wrapped, TRAINED)
    if lost := set_peft_model_state_dict(wrapped, weights, TRAINED).unexpected_keys:
        lost_layers, layers = ({key.partition(".lora_")[0].split(".")[-1] for key in keys} for keys in (lost, weights))
        others = ",".join(sorted(layers - lost_layers)) or "NAMES"
        raise UsageError(
            f"PEFT could not load this LoRA again, since it misreads the names of {len(lost)} weights, such as "
            f"{lost[0]}.\nLeave those layers out: --set lora.targets={others}"
        )
    return wrapped


def _load(model: Any, folder: Path, name: str, trainable: bool, dropout: float) -> Any:
    config = LoraConfig.from_pretrained(folder)
    config.inference_mode, config.lora_dropout, config.base_model_name_or_path = not trainable, dropout, None
    try:
        weights = load_peft_weights(str(folder), device="cpu")
        if renaming := _fit_to_text_model(model, list(weights), config):
            weights = {PREFIX + re.sub(TEXT_PART, "model.", k.removeprefix(PREFIX)): w for k, w in weights.items()}
        embeddings = saved_embeddings(model, weights, PREFIX)
        new_tokens = resize(model, config, embeddings)
        with warnings.catch_warnings(action="ignore"):  # PEFT only warns of the faults that are errors below.
            wrapped = get_peft_model(model, config, adapter_name=name)
            result = wrapped.load_adapter(
                str(folder), name, is_trainable=trainable, torch_device=str(model.device), key_mapping=renaming
            )
    except (ValueError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UsageError(f"The adapter in {folder} does not fit the model: {cause}") from error
    unexpected = [key for key in result.unexpected_keys if not (renaming and _is_visual(key))]
    unexpected = [key for key in unexpected if not (embeddings and key.endswith(COPIES))]
    if unexpected or result.missing_keys:
        raise UsageError(
            f"The adapter in {folder} does not fit the model: {len(unexpected)} of its weights match no "
            f"layer and {len(result.missing_keys)} are missing, such as "
            f"{[*unexpected, *result.missing_keys][0]}. Give --model the base that it was trained on."
        )
    check_new_tokens(model, new_tokens, folder)
    wrapped.saved_embeddings = embeddings  # The base lacks them, so every checkpoint has to carry them on.
    return wrapped


def _fit_to_text_model(model: Any, keys: list[str], config: Any) -> dict[str, str] | None:
    """Point `config` at the layers of the text model that we load, and give the renaming of the adapter's weights.

    An adapter made on the whole multimodal model names them otherwise.
    """
    if hasattr(model.base_model, "language_model"):
        return None
    keys = [key.removeprefix(PREFIX) for key in keys]
    if not any(re.match(TEXT_PART, key) for key in keys):
        return None
    layers = {re.sub(TEXT_PART, "model.", key).partition(".lora_")[0] for key in keys if ".lora_" in key}
    config.target_modules = layers.intersection(layer_names(model))
    config.target_parameters = [re.sub(TEXT_PART, "model.", name) for name in config.target_parameters or ()] or None
    return {TEXT_PART: "model."}


def _is_visual(key: str) -> bool:
    return bool(re.search(r"\.(visual|vision_tower|vision_model|multi_modal_projector)\.", key))


def save_adapter(wrapped: Any, base: Base, folder: Path) -> None:
    """Write one adapter that gives the policy on the base, however many are active."""
    config, weights = _joined(wrapped) if FROZEN in wrapped.peft_config else _single(wrapped, TRAINED)
    weights = getattr(wrapped, "saved_embeddings", {}) | weights
    adapted = {key.removeprefix(PREFIX).partition(".lora_")[0] for key in weights if ".lora_" in key}
    config.target_modules = target_names(wrapped.get_base_model(), adapted)
    config.base_model_name_or_path, config.revision, config.inference_mode = base.name, base.revision, True
    if base.has_vision_tower:  # PEFT has no task for these, and finds their class by its name.
        loaded = type(wrapped.get_base_model())
        config.task_type = None
        config.auto_mapping = {"base_model_class": loaded.__name__, "parent_library": loaded.__module__}
    fields = {key: sorted(value) if isinstance(value, set) else value for key, value in config.to_dict().items()}
    (folder / "adapter_config.json").write_text(json.dumps(fields, indent=2, sort_keys=True))
    tensors = {key: value.detach().cpu().contiguous().clone() for key, value in weights.items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def name_for_whole_model(folder: Path) -> None:
    """Rename a saved adapter's weights for the multimodal model of whose text part it is, as a server loads it."""
    file, text = folder / "adapter_model.safetensors", re.escape(f"{PREFIX}model.") + r"(?!language_model\.)"
    weights = {re.sub(text, f"{PREFIX}model.language_model.", key): w.clone() for key, w in load_file(file).items()}
    save_file(weights, file, metadata={"format": "pt"})


def _single(wrapped: Any, name: str) -> tuple[Any, dict[str, Tensor]]:
    """One adapter's config and weights. PEFT's own search, quadratic in the layers, takes 2% of a small step."""
    config, mark = copy.deepcopy(wrapped.peft_config[name]), f".{name}"
    own = {key: weight for key, weight in wrapped.state_dict().items() if mark in key}
    ends = (f".lora_A{mark}.weight", f".lora_B{mark}.weight")
    if config.bias == "none" and all(key.endswith(ends) for key in own):
        return config, {key.removesuffix(f"{mark}.weight") + ".weight": weight for key, weight in own.items()}
    return config, get_peft_model_state_dict(wrapped, adapter_name=name, save_embedding_layers=False)


def _joined(wrapped: Any) -> tuple[Any, dict[str, Tensor]]:
    """Two adapters as one of scale 1, zero-padded to one rank: s1 B1 A1 + s2 B2 A2 = [s1 B1, s2 B2] [A1; A2]."""
    pairs: dict[tuple[str, str], tuple[Tensor, Tensor]] = {}
    for path, layer in wrapped.named_modules():
        if names := [name for name in (FROZEN, TRAINED) if name in getattr(layer, "lora_A", ())]:
            pairs[f"{path}.lora_A.weight", f"{path}.lora_B.weight"] = (
                torch.cat([layer.lora_A[name].weight.float() for name in names]),
                torch.cat([layer.lora_B[name].weight.float() * layer.scaling[name] for name in names], dim=1),
            )
        elif FROZEN in getattr(layer, "lora_embedding_A", ()):
            pairs[f"{path}.lora_embedding_A", f"{path}.lora_embedding_B"] = (
                layer.lora_embedding_A[FROZEN].float(),
                layer.lora_embedding_B[FROZEN].float() * layer.scaling[FROZEN],
            )
    rank = max(len(a) for a, _ in pairs.values())
    weights = {}
    for (a_key, b_key), (a, b) in pairs.items():
        weights[a_key] = torch.nn.functional.pad(a, (0, 0, 0, rank - len(a)))
        weights[b_key] = torch.nn.functional.pad(b, (0, rank - len(a)))
    config = copy.deepcopy(wrapped.peft_config[TRAINED])
    config.r, config.lora_alpha, config.use_rslora = rank, rank, False
    return config, weights
