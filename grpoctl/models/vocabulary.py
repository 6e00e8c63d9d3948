"""Adapters that bring embeddings of their own, as those with added tokens do."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import load_peft_weights
from torch import Tensor

from ..core.errors import UsageError

WRAPPERS = r"(\.(base_layer|original_module|token_adapter))*"


def saved_embeddings(model: Any, weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Those of an adapter's weights that replace the base's embedding or head. `model` has no adapter yet."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    names = "|".join(re.escape(prefix + name) for name, module in model.named_modules() if module in ends)
    return {key: value for key, value in weights.items() if re.fullmatch(rf"({names}){WRAPPERS}\.(weight|bias)", key)}


def saved_rows(folder: Path) -> int | None:
    """How many tokens an adapter has embeddings for, going by its weights' names, for want of the model."""
    usual = rf"\.(embed_tokens|embed_in|embed_out|(word_)?embeddings|wte|lm_head){WRAPPERS}\.weight$"
    weights = load_peft_weights(str(folder), device="cpu")
    return next((len(value) for key, value in weights.items() if re.search(usual, key)), None)


@torch.no_grad()
def resize(model: Any, config: Any, embeddings: Mapping[str, Tensor]) -> range:
    """Give the model the adapter's number of tokens, and return the new ids. Their weights are NaN until loaded."""
    before, trained = len(model.get_input_embeddings().weight), config.trainable_token_indices or []
    ids = [index for part in trained.values() for index in part] if isinstance(trained, dict) else trained
    after = max(map(len, embeddings.values()), default=max(before, max(ids, default=0) + 1))
    if after != before:
        model.resize_token_embeddings(after, mean_resizing=False)
        model.requires_grad_(False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[before:] = torch.nan
    return range(before, after)


@torch.no_grad()
def check_new_tokens(model: Any, new: range, folder: Path) -> None:
    """Refuse an adapter that left an added token without weights. Stock PEFT would draw them at random."""
    if not new:
        return
    embedded = model.get_input_embeddings()(torch.tensor(new, device=model.device))
    if not model.get_output_embeddings()(embedded.to(model.dtype)).isfinite().all():
        raise UsageError(
            f"The adapter in {folder} adds {len(new)} tokens, but lacks their rows of the embedding or the head, "
            'which would be random. Save it with modules_to_save=["embed_tokens", "lm_head"].'
        )
