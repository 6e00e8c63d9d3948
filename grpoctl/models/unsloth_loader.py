"""Loading the base through Unsloth, for its 4-bit weights, kernels and gradient checkpointing."""

import os
from typing import Any

import torch

from ..core.errors import UsageError, import_extra
from ..core.settings import ModelSettings


def import_unsloth() -> Any:
    """Import Unsloth, which patches transformers and PEFT, and asks to be imported before them."""
    if not torch.cuda.is_available():
        raise UsageError("Unsloth needs a GPU, and torch finds none. Use --loader transformers.")
    os.environ.setdefault("UNSLOTH_DISABLE_STATISTICS", "1")
    return import_extra("unsloth", "unsloth")


def load_with_unsloth(
    name: str, revision: str | None, settings: ModelSettings, dtype: torch.dtype, context: int, train_all: bool
) -> Any:
    """Load through `FastModel`, which keeps transformers' own layers, so that prefix trees may work on them."""
    model, _ = import_unsloth().FastModel.from_pretrained(
        model_name=name,
        revision=revision,
        use_exact_model_name=True,  # Else it takes its own upload of the model, which the card would not name.
        max_seq_length=context,
        dtype=dtype,
        load_in_4bit=settings.load_in_4bit,
        full_finetuning=train_all,
        float32_mixed_precision=True,
        use_gradient_checkpointing="unsloth",
        trust_remote_code=settings.trust_remote_code,
        device_map={"": torch.cuda.current_device()},
        return_logits=True,
        text_only=True,
        attn_implementation="sdpa",
    )
    return model
