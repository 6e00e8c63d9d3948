"""Which models' layers can run over prefix trees, and switching them to that and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .attention import IMPLEMENTATIONS
from .recurrent import branch_mixers, tree_mixers

# transformers' names in `layer_types`. A hybrid layer has both attention and a recurrent part.
SLIDING = {"sliding_attention", "hybrid_sliding"}
ATTENTION = {"full_attention", "hybrid", *SLIDING}
RECURRENT = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
FEED_FORWARD = {"mlp", "moe"}
PROBE_WINDOW = 4


def kinds_of(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ["full_attention"])


def has_window(config: Any) -> bool:
    return bool(kinds_of(config) & SLIDING or getattr(config, "sliding_window", None))


def known_obstacle(model: Any) -> str | None:
    """Why trees need not even be tried."""
    config = model.config.get_text_config()
    if unknown := kinds_of(config) - ATTENTION - RECURRENT - FEED_FORWARD:
        return f"the model has {', '.join(sorted(unknown))} layers"
    if not kinds_of(config) & ATTENTION:
        return "the model has only recurrent layers"
    if config._attn_implementation == "sdpa" or (
        config._attn_implementation == "eager" and model.is_backend_compatible()
    ):
        return None
    return "the model has an attention of its own"


def switch_to_trees(model: Any) -> None:
    """Passes that bring no trees go on as before."""
    config = model.config.get_text_config()
    model.set_attn_implementation(IMPLEMENTATIONS[config._attn_implementation])
    if kinds_of(config) & RECURRENT:
        branch_mixers(model)


def switch_back(model: Any) -> None:
    for layer in tree_mixers(model):
        del layer.forward
    for stock, ours in IMPLEMENTATIONS.items():
        if model.config.get_text_config()._attn_implementation == ours:
            model.set_attn_implementation(stock)


@contextmanager
def narrowed(config: Any) -> Iterator[None]:
    """Make any sliding window so short for a while that a proof's few tokens outgrow it."""
    if not (window := getattr(config, "sliding_window", None)):
        yield
        return
    config.sliding_window = PROBE_WINDOW
    try:
        yield
    finally:
        config.sliding_window = window
