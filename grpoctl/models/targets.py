"""Which layers a new LoRA adapts."""

from typing import Any

from peft import LoraConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..core.errors import unknown
from ..core.progress import log
from ..core.settings import LoraSettings


def lora_config(model: Any, settings: LoraSettings) -> Any:
    """Name every layer outright, so that a target that matches nothing is an error and a router is a choice."""
    modules = dict(model.named_modules())
    routers = [
        name
        for name, module in modules.items()
        if _leaf(name) in ("gate", "router")
        and f"{name.rpartition('.')[0]}.experts" in modules
        and hasattr(module, "weight")
    ]
    linear = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)]
    candidates = list(dict.fromkeys(linear + routers))
    head = model.get_output_embeddings()
    chosen = set(routers if settings.router else [])
    for target in settings.targets:
        if target == "all-linear":
            matches = [name for name in linear if modules[name] is not head and name not in routers]
        else:
            matches = [name for name in candidates if f".{name}".endswith(f".{target}")]
        if not matches:
            raise unknown("LoRA target", target, {"all-linear", *map(_leaf, candidates)})
        chosen.update(matches)
    adapted_routers = chosen.intersection(routers)
    log.info(
        f"LoRA of rank {settings.r} on {len(chosen)} layers: {', '.join(sorted(set(map(_leaf, chosen))))}."
        + (f" {len(adapted_routers)} of them are the mixture of experts' router." if adapted_routers else "")
    )
    layers = chosen.intersection(linear)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.r,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        use_rslora=settings.use_rslora,
        fan_in_fan_out=any(isinstance(modules[name], Conv1D) for name in layers),
        target_modules=_shortest_names(layers, modules),
        target_parameters=[f"{name}.weight" for name in sorted(chosen - layers)] or None,
    )


def _shortest_names(layers: set[str], modules: dict[str, Any]) -> list[str]:
    """The layers' last names where those match nothing else, or else their full names."""
    leaves = set(map(_leaf, layers))
    return sorted(leaves if {name for name in modules if _leaf(name) in leaves} == layers else layers)


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
