"""The policy: a base model with its adapters, what of it trains, and the frozen reference that it started as."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ..core.errors import UsageError
from ..core.progress import log
from ..core.settings import LoraSettings, ModelSettings
from .adapters import attach, save_adapter
from .base import DTYPES, TEMPLATE_FILE, Base, load_weights
from .devices.half_lora import compute_lora_in_base_precision
from .image_embedding import Features, embed_images
from .network import Network
from .sharding import joined, own_part, shard, share_of
from .vision import Vision

_versions = itertools.count()


class Policy:
    """Loads a base with its adapters, and keeps the starting values of what trains.

    `start` is a folder with an adapter or with all weights. `lora` says what trains; None is for playing only.
    With `shards` above 1, each of that many processes holds a shard of the layers, and all must act together.
    `loaded` is the base's model, if it is in memory already.
    """

    def __init__(
        self,
        base: Base,
        settings: ModelSettings,
        start: Path | None = None,
        lora: LoraSettings | None = None,
        seed: int = 0,
        shards: int = 1,
        loaded: Any = None,
    ) -> None:
        self.base, self._own_template = base, bool(settings.chat_template)
        adapter = start if start and (start / "adapter_config.json").exists() else None
        if adapter and not self._own_template:
            _warn_of_other_template(base, adapter / TEMPLATE_FILE)
        train_all = lora is not None and not lora.enabled
        loading = settings.model_copy(update={"device": "cpu"}) if shards > 1 else settings
        model = load_weights(base, loading, None if adapter else start, train_all) if loaded is None else loaded
        torch.manual_seed(seed)
        self.peft: Any = None
        if train_all:
            model.requires_grad_(True)
        elif adapter or lora:
            self.peft = attach(model, adapter, lora).eval()
            if settings.device != "cpu" and settings.loader != "unsloth":  # Which has its own.
                compute_lora_in_base_precision(model)
        if adapter and base.added_tokens:
            _check_added_tokens(base, adapter, model.config.get_text_config().vocab_size)
        self.images = embed_images(model, base.vision) if isinstance(base.vision, Vision) else None
        if shards > 1:
            shard(model, settings.device, shards)
        self.network = Network(model, DTYPES[settings.dtype], settings.share_prefixes, sharded=shards > 1)
        self.is_base = start is None and lora is None
        self.version = next(_versions)
        self.network.checkpointing = settings.loader == "unsloth"  # It has its own.
        self.trainable: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._starts_as_base = self.peft is not None and adapter is None
        self._start = self._set_aside()

    @property
    def rank(self) -> int:
        """The rank of the one adapter that `save` writes. 0 without an adapter."""
        configs = self.peft.peft_config.values() if self.peft is not None else []
        return sum(max([config.r, *(config.rank_pattern or {}).values()]) for config in configs)

    @property
    def fixed_features(self) -> Features | None:
        """The images' features, if this policy trains and leaves them alone, so that its checkpoints have the same."""
        return self.images.features if self.images and self.trainable else None

    def changed(self) -> None:
        """Give the weights a new `version`, which no other weights in this process have had."""
        self.version = next(_versions)

    def enable_gradient_checkpointing(self) -> None:
        if self.network.checkpointing:
            return
        model, self.network.checkpointing = self.network.model, True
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
        """Compute as the starting policy for a while, without gradients."""
        with torch.no_grad(), self.peft.disable_adapter() if self._starts_as_base else self._as_at_start():
            yield

    @contextmanager
    def _as_at_start(self) -> Iterator[None]:
        current = self._set_aside()
        try:
            self._overwrite(self._start)
            yield
        finally:
            self._overwrite(current)

    def _set_aside(self) -> dict[str, Tensor]:
        """Copy what trains. A LoRA is small and stays on its device, or the host would wait for each weight."""
        device = "cpu" if self.peft is None else self.network.device
        return {name: own_part(parameter).to(device, copy=True) for name, parameter in self.trainable.items()}

    def _overwrite(self, parts: Mapping[str, Tensor]) -> None:
        for name, parameter in self.trainable.items():
            own_part(parameter).copy_(parts[name])

    def assign(self, weights: Mapping[str, Tensor] | None = None) -> None:
        """Overwrite what trains, by default with its starting values."""
        self._overwrite({n: share_of(weights[n], p) for n, p in self.trainable.items()} if weights else self._start)
        self.changed()

    def save(self, folder: Path | None) -> None:
        """Write one adapter for stock PEFT or, where all weights train, a model for stock transformers.

        Processes that only contribute their shards pass None.
        """
        whole = None
        if self.peft is None and self.network.sharded:
            whole = {name: joined(own_part(p), p) for name, p in self.network.model.state_dict().items()}
        if folder is None:
            return
        if self.peft is not None:
            save_adapter(self.peft, self.base, folder)
            if self.base.added_tokens:
                self.base.tokenizer.save_pretrained(folder)
            elif self._own_template:
                (folder / TEMPLATE_FILE).write_text(self.base.tokenizer.chat_template, encoding="utf-8")
        else:
            self.network.model.save_pretrained(folder, state_dict=whole)
            self.base.save_processing(folder)


def _check_added_tokens(base: Base, adapter: Path, rows: int) -> None:
    if len(base.tokenizer) > rows:
        raise UsageError(
            f"The tokenizer in {adapter} has {len(base.tokenizer)} tokens, but there are embeddings for {rows}. Save "
            "the adapter with save_embedding_layers=True, or remove its tokenizer's files to use the base's."
        )
    log.info("The adapter has added tokens, so its own tokenizer and chat template are used.")


def _warn_of_other_template(base: Base, file: Path) -> None:
    if file.exists() and file.read_text(encoding="utf-8") != base.tokenizer.chat_template:
        log.warning(f"The adapter has another chat template than its base. To use it: --chat-template {file}")
