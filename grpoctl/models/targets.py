"""Which layers a new LoRA adapts."""

from typing import Any

from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..core.errors import UsageError, unknown
from ..core.progress import log
from ..core.settings import LoraSettings
from .base import vision_modules

LAYERS = (nn.Linear, Conv1D, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
# PEFT refuses `out_proj` in these, since their fused kernels read its weight and would pass a LoRA by.
FUSED_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def lora_config(model: Any, settings: LoraSettings) -> Any:
    """PEFT's config, with each layer named, so that a target that matches nothing is an error, and a router opt-in."""
    towers = vision_modules(model)
    if settings.vision and not towers:
        log.warning("lora.vision has no effect: the model is loaded without a vision tower.")
    modules = {name: module for name, module in model.named_modules() if settings.vision or name not in towers}
    routers = [
        name
        for name, module in modules.items()
        if _leaf(name) in ("gate", "router")
        and f"{name.rpartition('.')[0]}.experts" in modules
        and hasattr(module, "weight")
    ]
    linear = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)]
    linear = [name for name in linear if not hasattr(modules[name], "n_groups")]  # Block-diagonal, as no LoRA is.
    candidates = list(dict.fromkeys(linear + routers))
    head = model.get_output_embeddings()
    bypassed = [name for name in linear if _is_bypassed(model, name)]
    chosen = set(routers if settings.router else [])
    for target in settings.targets:
        if target == "all-linear":
            matches = [name for name in linear if modules[name] is not head and name not in routers + bypassed]
        else:
            matches = [name for name in candidates if f".{name}".endswith(f".{target}")]
        if not matches and not settings.vision and any(f".{name}".endswith(f".{target}") for name in towers):
            raise UsageError(f"The LoRA target {target} is only in the vision tower. Add --set lora.vision=true")
        if not matches:
            raise unknown("LoRA target", target, {"all-linear", *map(_leaf, candidates)})
        if idle := [name for name in matches if name in bypassed]:
            raise UsageError(
                f"The model reads the weight of {idle[0]} directly, so a LoRA there would have no effect. "
                f"Leave {target} out of lora.targets."
            )
        chosen.update(matches)
    if settings.router and not routers:
        log.warning("lora.router has no effect: the model has no mixture of experts' router.")
    adapted_routers = chosen.intersection(routers)
    log.info(
        f"LoRA of rank {settings.r} on {len(chosen)} layers: {', '.join(sorted(set(map(_leaf, chosen))))}."
        + (f" {len(adapted_routers)} of them are the mixture of experts' router." if adapted_routers else "")
    )
    layers = chosen.intersection(linear)
    if settings.dropout and chosen != layers:
        raise UsageError("PEFT has no dropout for this router. Use --set lora.dropout=0, or leave the router out.")
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.r,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        use_rslora=settings.use_rslora,
        fan_in_fan_out=any(isinstance(modules[name], Conv1D) for name in layers),
        target_modules=target_names(model, layers),
        target_parameters=[f"{name}.weight" for name in sorted(chosen - layers)] or None,
    )


def layer_names(model: Any) -> set[str]:
    """What `target_modules` can name, with or without an adapter on it: no router, and no fused experts."""
    bare = {name: m.get_base_layer() if isinstance(m, LoraLayer) else m for name, m in model.named_modules()}
    return {name for name, module in bare.items() if isinstance(module, LAYERS)}


def target_names(model: Any, chosen: set[str]) -> list[str]:
    """The chosen layers' last names where those match nothing else, or else their full names.

    In a mixture of experts PEFT takes a bare `gate_proj` to mean the fused experts as well.
    """
    layers, names = chosen & layer_names(model), [name for name, _ in model.named_modules()]
    leaves = set(map(_leaf, layers))
    plain = {name for name in names if _leaf(name) in leaves} == layers and "experts" not in map(_leaf, names)
    return sorted(leaves if plain else layers)


def _is_bypassed(model: Any, name: str) -> bool:
    """Whether a Mamba mixer uses the layer's weight without calling the layer."""
    parent, _, leaf = name.rpartition(".")
    if leaf == "dt_proj":
        return hasattr(model.get_submodule(parent), "x_proj") and not hasattr(model.config, "_is_quantized")
    return leaf == "out_proj" and model.config.model_type in FUSED_OUT_PROJ


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
