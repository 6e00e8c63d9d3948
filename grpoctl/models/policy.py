"""The policy: a base model with its adapters, what of it trains, and the frozen reference that it started as."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ..core.progress import log
from ..core.settings import LoraSettings, ModelSettings
from .adapters import attach, save_adapter
from .base import DTYPES, TEMPLATE_FILE, Base, load_weights
from .network import Network


class Policy:
    """`start` is a folder with an adapter or with all weights. `lora` says what trains; None is for playing only."""

    def __init__(
        self,
        base: Base,
        settings: ModelSettings,
        start: Path | None = None,
        lora: LoraSettings | None = None,
        seed: int = 0,
    ) -> None:
        self.base, self._own_template = base, bool(settings.chat_template)
        adapter = start if start and (start / "adapter_config.json").exists() else None
        if adapter and not self._own_template:
            _mind_template(base, adapter / TEMPLATE_FILE)
        train_all = lora is not None and not lora.enabled
        model = load_weights(base, settings, None if adapter else start, train_all)
        torch.manual_seed(seed)
        self.peft: Any = None
        if train_all:
            model.requires_grad_(True)
        elif adapter or lora:
            self.peft = attach(model, adapter, lora).eval()
        self.network = Network(model, DTYPES[settings.dtype], settings.share_prefixes)
        self.trainable: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._starts_as_base = self.peft is not None and adapter is None
        self._start = {name: p.detach().to("cpu", copy=True) for name, p in self.trainable.items()}

    def enable_gradient_checkpointing(self) -> None:
        model = self.network.model
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)  # Its new name.
        enable({"use_reentrant": False})

    @contextmanager
    def training(self) -> Iterator[None]:
        """Turn on checkpointing and LoRA dropout alone. The base's own dropout would part learner from sampler."""
        for name, module in self.network.model.named_modules():
            module.training = isinstance(module, GradientCheckpointingLayer) or ".lora_dropout" in name
            if module.training and isinstance(getattr(module, "dropout", None), float):  # As OPT's layers have.
                module.dropout = 0.0
        try:
            yield
        finally:
            self.network.model.eval()

    @contextmanager
    def reference(self) -> Iterator[None]:
        """Be the starting policy for a while, without gradients."""
        with torch.no_grad(), self.peft.disable_adapter() if self._starts_as_base else self._as_at_start():
            yield

    @contextmanager
    def _as_at_start(self) -> Iterator[None]:
        current = {name: parameter.data for name, parameter in self.trainable.items()}
        try:
            for name, parameter in self.trainable.items():
                parameter.data = self._start[name].to(parameter.device)
            yield
        finally:
            for name, parameter in self.trainable.items():
                parameter.data = current[name]

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor] | None = None) -> None:
        """Overwrite what trains, by default with its starting values."""
        for name, parameter in self.trainable.items():
            parameter.copy_((self._start if weights is None else weights)[name])

    def save(self, folder: Path) -> None:
        """Write one adapter for stock PEFT or, where all weights train, a model for stock transformers."""
        if self.peft is not None:
            save_adapter(self.peft, self.base, folder)
            if self._own_template:
                (folder / TEMPLATE_FILE).write_text(self.base.tokenizer.chat_template, encoding="utf-8")
        else:
            self.network.model.save_pretrained(folder)
            self.base.tokenizer.save_pretrained(folder)


def _mind_template(base: Base, file: Path) -> None:
    if file.exists() and file.read_text(encoding="utf-8") != base.tokenizer.chat_template:
        log.warning(f"The adapter has another chat template than its base. To use it: --chat-template {file}")
