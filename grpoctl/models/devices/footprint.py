"""What a training pass keeps in memory, from a model's shape, and the sizes of pass that fit."""

from dataclasses import dataclass
from typing import Any

from ...core.settings import TrainSettings
from ..logprobs import CHUNK_LOGITS

CPU_TOKENS, GPU_TOKENS = 640, 8192
LOGIT_BYTES = 16  # A logit, its log-softmax and the gradients of both, in fp32.
MOST_LOGITS = 2**27  # Some hundreds of rows, which is enough to keep a GPU busy.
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


def footprint(model: Any, size: int, rank: int) -> Footprint:
    """What `model` keeps for its backward pass, in a precision of `size` bytes. With `rank` 0 all weights train."""
    text = model.config.get_text_config()
    width, layers = text.hidden_size, _number(text, "num_hidden_layers") or 1
    autocast = not rank and size < 4
    norm = 4 if rank else 8  # Bytes for each number. A norm works in fp32, and one that trains keeps its result too.
    queries, keys = attention_widths(text)
    attention = size * (2 * queries + 2 * keys)  # Its three inputs, and its output.
    if any(name.endswith("q_norm") for name, _ in model.named_modules()):
        attention += (4 if rank else 4 + size) * (queries + keys)
    active = _number(text, "moe_intermediate_size") * (_number(text, "num_experts_per_tok") + 1)
    mlp = 4 * size * (active or _number(text, "intermediate_size") or 4 * width)
    inputs = size * width * (5 if autocast else 2)  # Autocast makes a copy for each of five layers that read them.
    layer = 2 * norm * width + inputs + attention + mlp + 7 * size * rank
    stream = width * (4 if autocast else size)
    # The backward pass of one layer makes about as much again as that layer kept.
    return Footprint((layers + 1) * layer, layers * stream + 2 * layer, size * model.num_parameters() * autocast)


def attention_widths(text: Any) -> tuple[int, int]:
    """The numbers in a token's queries, and in its keys."""
    heads = _number(text, "num_attention_heads") or 1
    head = _number(text, "head_dim") or text.hidden_size // heads
    return heads * head, (_number(text, "num_key_value_heads") or heads) * head


def _number(text: Any, name: str) -> int:
    """A configuration's value, or 0. Some have one for each layer."""
    value = getattr(text, name, None)
    return int(max(value) if isinstance(value, list | tuple) else value or 0)


def _power_of_two(at_most: float) -> int:
    return 1 << int(max(at_most, 1)).bit_length() - 1
