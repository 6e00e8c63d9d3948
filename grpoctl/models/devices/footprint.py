"""What a training pass keeps in memory, from a model's shape, and the sizes of pass that fit."""

from dataclasses import dataclass
from typing import Any

from ...core.settings import TrainSettings
from ..logprobs import CHUNK_LOGITS

CPU_TOKENS, GPU_TOKENS = 640, 8192
LOGIT_BYTES = 16  # A logit, its log-softmax and the gradients of both, in fp32.
MOST_LOGITS = 2**27  # Some hundreds of rows, which is enough to keep a GPU busy.
RECURRENT = "linear_attention"
DELTA_RULE_BYTES = 94  # For each number of a token's values, as measured in transformers' own kernel.
USABLE = 0.8  # Of free memory. The rest is for fragmentation, kernels' workspaces and the estimate's error.


@dataclass(frozen=True)
class Sizes:
    """A micro-batch's tokens, the logits in a chunk of the head, and whether to use gradient checkpointing."""

    tokens: int
    logits: int
    checkpointing: bool


@dataclass(frozen=True)
class Footprint:
    """The bytes of a pass: `plain` or `checkpointed` for each token, and the `casts` of weights that are in fp32."""

    plain: int
    checkpointed: int
    casts: int

    def bytes_for(self, sizes: Sizes) -> int:
        kept = sizes.tokens * self.checkpointed if sizes.checkpointing else sizes.tokens * self.plain + self.casts
        return kept + sizes.logits * LOGIT_BYTES

    def fitted(self, wanted: Sizes, longest: int, free: int) -> Sizes:
        """Cut `wanted` down to `free` bytes of a GPU, with checkpointing if `longest` tokens would not fit without.

        Memory gives powers of two, so that a few bytes more or less do not change how a resumed run rounds.
        """
        logits = min(max(_power_of_two(free / 8 / LOGIT_BYTES), CHUNK_LOGITS), MOST_LOGITS)
        room = USABLE * free - logits * LOGIT_BYTES
        plain = (room - self.casts) / self.plain
        checkpointing = wanted.checkpointing or plain < longest
        fitting = room / self.checkpointed if checkpointing else plain
        return Sizes(wanted.tokens if wanted.tokens <= fitting else _power_of_two(fitting), logits, checkpointing)


def usual_sizes(train: TrainSettings, device: str, longest: int) -> Sizes:
    """The sizes where memory is ample. Half as much again as the `longest` episode lets a group share its prompt."""
    tokens = max(CPU_TOKENS if device == "cpu" else GPU_TOKENS, int(1.5 * longest))
    return Sizes(train.micro_batch_tokens or tokens, CHUNK_LOGITS, train.gradient_checkpointing)


def learners_share(free: int, train: TrainSettings) -> int:
    """With a lag, the sampler's cache grows while the update runs."""
    return free // 2 if train.lag else free


def footprint(model: Any, size: int, rank: int) -> Footprint:
    """What `model` keeps for its backward pass, in a precision of `size` bytes. With `rank` 0 all weights train."""
    text = model.config.get_text_config()
    width, autocast = _number(text, "hidden_size"), not rank and size < 4
    layers = [_layer_bytes(layer, kind, size, rank) for layer, kind in _layers(text)]
    # Architectures differ most in their norms, which work in fp32. One that trains keeps its result too.
    norms, norm = 0, (4 if rank else 8) * width
    for name, module in model.named_modules():
        if name.endswith("q_norm"):
            norms += (4 if rank else 4 + size) * sum(_attention_widths(_layers(text)[0][0]))
        elif "Norm" in type(module).__name__ and getattr(getattr(module, "weight", None), "shape", None) == (width,):
            norms += norm
    largest, streams = max(layers) + 2 * norm, len(layers) * width * (4 if autocast else size)
    # The backward pass of one layer makes about as much again as that layer kept.
    return Footprint(sum(layers) + norms + largest, streams + 2 * largest, size * model.num_parameters() * autocast)


def cached_numbers(text: Any) -> int:
    """The numbers in a token's keys and values, as if every layer but a recurrent one kept them."""
    return sum(2 * _attention_widths(layer)[1] for layer, kind in _layers(text) if kind != RECURRENT)


def _layers(text: Any) -> list[tuple[Any, str | None]]:
    """Each layer's configuration and its kind."""
    kinds = getattr(text, "layer_types", None) or [None] * (_number(text, "num_hidden_layers") or 1)
    varied = getattr(text, "is_heterogeneous", False)
    return [(text.per_layer_config[index] if varied else text, kind) for index, kind in enumerate(kinds)]


def _layer_bytes(layer: Any, kind: str | None, size: int, rank: int) -> int:
    """What a layer keeps for a token, apart from its norms."""
    width, experts = _number(layer, "hidden_size"), _number(layer, "num_experts_per_tok")
    copies = 5 if not rank and size < 4 else 2  # Of its inputs: autocast makes one for each matrix that reads them.
    mixing = 2 * size * sum(_attention_widths(layer))  # Attention's three inputs, and its output.
    if kind == RECURRENT and (values := _number(layer, "linear_num_value_heads")):
        mixing = DELTA_RULE_BYTES * values * _number(layer, "linear_value_head_dim")
    inner = _number(layer, "moe_intermediate_size") or _number(layer, "intermediate_size") or 4 * width
    return size * ((copies + experts) * width + 4 * inner * (1 + experts) + 7 * rank) + mixing


def _attention_widths(layer: Any) -> tuple[int, int]:
    """The numbers in a token's queries, and in its keys."""
    heads = _number(layer, "num_attention_heads") or 1
    head = _number(layer, "head_dim") or _number(layer, "hidden_size") // heads
    return heads * head, (_number(layer, "num_key_value_heads") or heads) * head


def _number(text: Any, name: str) -> int:
    """A configuration's value, or 0. Some have one for each layer."""
    value = getattr(text, name, None)
    return int(max(value) if isinstance(value, list | tuple) else value or 0)


def _power_of_two(at_most: float) -> int:
    return 1 << int(max(at_most, 1)).bit_length() - 1
