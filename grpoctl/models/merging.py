"""Merging an adapter into a copy of its base, and measuring what that changes."""

import gc
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..core.settings import ModelSettings
from .adapters import attach
from .base import DTYPES, TEMPLATE_FILE, Base, describe_base, load_weights
from .network import Row
from .policy import Policy

PROBE = "Why is the sky blue? Answer in one sentence, then count from 1 to 20."


class Trained:
    """The adapter, or all the weights, in `folder`. They are loaded anew for each use."""

    def __init__(self, settings: ModelSettings, folder: Path) -> None:
        template, self._folder = folder / TEMPLATE_FILE, folder
        self._settings = settings.model_copy(
            update={
                "device": "cuda" if settings.device == "cuda" and torch.cuda.is_available() else "cpu",
                "chat_template": str(template) if template.exists() else None,
                "share_prefixes": False,
                "loader": "transformers",
            }
        )
        self.base = describe_base(self._settings, folder)

    def probe(self) -> list[Row]:
        """Tokens to measure on, where no episodes are stored."""
        content = [{"type": "text", "text": PROBE}] if self.base.has_vision_tower else PROBE
        ids = self.base.tokenizer.apply_chat_template([{"role": "user", "content": content}], return_dict=False)
        return [(ids, range(1, len(ids)))]

    def logprobs(self, rows: Sequence[Row]) -> Tensor:
        return _logprobs(self.base, self._settings, self._folder, rows)

    def save_merged(self, folder: Path) -> None:
        _save_merged(self.base, self._settings, self._folder, folder)

    def merge(self, folder: Path, rows: Sequence[Row]) -> dict[str, float]:
        """Save the merged model in `folder`. Gives how far its log-probs, read back, are from the adapter's."""
        trained = self.logprobs(rows := rows or self.probe())
        self.save_merged(folder)
        unquantised = self._settings.model_copy(update={"load_in_4bit": False})
        return gap(_logprobs(self.base, unquantised, folder, rows), trained)


def gap(logprobs: Tensor, others: Tensor) -> dict[str, float]:
    gaps = (logprobs - others).abs()
    return {"mean": float(gaps.mean()), "max": float(gaps.max()), "tokens": len(gaps)}


@torch.no_grad()
def _logprobs(base: Base, settings: ModelSettings, folder: Path, rows: Sequence[Row]) -> Tensor:
    gc.collect()  # One copy of the model at a time.
    network = Policy(base, settings, folder).network
    return torch.cat([network.logprobs([row]).cpu() for row in rows])


def _save_merged(base: Base, settings: ModelSettings, adapter: Path, folder: Path) -> None:
    gc.collect()
    model = load_weights(base, settings)
    if settings.load_in_4bit:
        # The adapter learnt on the rounded weights, and quantising the sum again would round most of it away.
        model = model.dequantize().to(DTYPES[settings.dtype])
    wrapped = attach(model, adapter, None)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head.weight is embedding.weight and any(hasattr(layer, "base_layer") for layer in (head, embedding)):
        getattr(head, "base_layer", head).weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False  # Or the change to one would reach the other.
    wrapped.merge_and_unload().save_pretrained(folder)
    base.save_processing(folder)
