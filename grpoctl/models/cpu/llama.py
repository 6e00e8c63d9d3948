"""The forward pass of Llama-like models over prefix trees on a CPU, in a quarter of transformers' operations.

In decoding, each small operation finds the caches flushed by the weights, and together they cost as much as the matrix
products. In an update, this keeps fewer activations.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..base import text_body
from ..prefix.attention import NewNodes
from ..prefix.scoring import Scoring
from .linears import FusedLinear, concatenated

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
LINEARS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


class Norm:
    """RMS normalisation with a frozen weight [..., width]."""

    def __init__(self, weight: Tensor, eps: float) -> None:
        width = weight.shape[-1]
        self.weight, self._floor = weight.detach() * math.sqrt(width), torch.tensor(math.sqrt(width * eps))

    def __call__(self, x: Tensor) -> Tensor:
        return _norm_with_grad(self, x) if x.requires_grad else self.compute(x)[0]

    def compute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        length = torch.linalg.vector_norm(x, 2, -1, True).hypot_(self._floor)
        return x.mul(self.weight).div_(length), length


class Layer(NamedTuple):
    """A decoder layer. `qk_norm` is for the queries and keys, in models that have one."""

    slides: bool
    first_norm: Norm
    qkv: FusedLinear
    qk_norm: Norm | None
    out: FusedLinear
    second_norm: Norm
    gate_up: FusedLinear
    down: FusedLinear


class LlamaForward:
    """Stands in for the forward pass of a model without its head."""

    def __init__(self, body: Any, layers: Sequence[Layer]) -> None:
        self._body, self.layers, config = body, layers, body.config
        self._norm = Norm(self._body.norm.weight, config.rms_norm_eps)
        self._heads, self._key_heads = config.num_attention_heads, config.num_key_value_heads
        self._scale = self._body.layers[0].self_attn.scaling

    def __call__(self, ids: Tensor, positions: Tensor, new_nodes: Sequence[NewNodes], wanted: Tensor | None) -> Tensor:
        """ids and positions [1, nodes] give the hidden states [nodes, width] of all nodes, or of those `wanted`."""
        hidden: Tensor = self._body.embed_tokens(ids)[0]
        nodes, rotated = len(hidden), self._heads + self._key_heads
        cos, sin = (part.view(nodes, 1, 2, -1) for part in self._body.rotary_emb(hidden, positions))
        sin = sin * torch.tensor([[-1.0], [1.0]])
        sizes, training = [new.size for new in new_nodes], torch.is_grad_enabled()
        for layer in self.layers:
            heads = layer.qkv(layer.first_norm(hidden))
            if layer.qk_norm:
                first, values = heads.view(nodes, rotated + self._key_heads, -1).split([rotated, self._key_heads], 1)
                heads = torch.cat([layer.qk_norm(first).flatten(1), values.flatten(1)], 1)
            heads = (_rotate_with_grad if training else _rotate)(heads, cos, sin, rotated)
            parts = heads.split(sizes) if len(sizes) > 1 else [heads]
            scoring = Scoring(self._scale, self._body.config.sliding_window if layer.slides else None)
            outputs = [out for pair in zip(new_nodes, parts, strict=True) for out in self._attend(*pair, scoring)]
            attended = (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).reshape(nodes, -1)
            if wanted is not None and layer is self.layers[-1]:  # No later layer reads the others.
                hidden, attended = hidden.index_select(0, wanted), attended.index_select(0, wanted)
            hidden = layer.out(attended).add_(hidden)
            both = layer.gate_up(layer.second_norm(hidden))
            hidden = layer.down(_swiglu_with_grad(both) if training else _swiglu(both)).add_(hidden)
        return self._norm(hidden)

    def _attend(self, new: NewNodes, heads: Tensor, scoring: Scoring) -> list[Tensor]:
        """`heads` [nodes, widths] has each node's query heads, then its key heads, then its value heads."""
        counts = [self._heads, self._key_heads, self._key_heads]
        query, key, value = heads.view(1, new.size, sum(counts), -1).transpose(1, 2).split_with_sizes(counts, 1)
        return new.attend(query, key, value, scoring)


def llama_forward(model: Any) -> LlamaForward | None:
    """Build the pass for a model. None unless every linear layer is fused, and the norms are plain and frozen."""
    config, body = model.config.get_text_config(), text_body(model)
    if config.model_type not in MODEL_TYPES or config.hidden_act != "silu":
        return None
    if body.rotary_emb.rope_type == "longrope":  # A prompt alone would be rotated by other angles.
        return None
    norms = [module for name, module in body.named_modules() if name.endswith("norm")]
    if any(not type(norm).__name__.endswith("RMSNorm") or norm.weight.requires_grad for norm in norms):
        return None
    layers, eps = [], config.rms_norm_eps
    for layer in body.layers:
        linears = [concatenated([layer.get_submodule(name) for name in names]) for names in LINEARS]
        if not all(linears):
            return None
        qkv, out, gate_up, down = filter(None, linears)
        qk_norm = None
        if hasattr(layer.self_attn, "q_norm"):
            queries = [layer.self_attn.q_norm.weight] * config.num_attention_heads
            keys = [layer.self_attn.k_norm.weight] * config.num_key_value_heads
            qk_norm = Norm(torch.stack(queries + keys), eps)
        first, second = Norm(layer.input_layernorm.weight, eps), Norm(layer.post_attention_layernorm.weight, eps)
        slides = config.model_type == "mistral" or bool(getattr(layer.self_attn, "sliding_window", None))
        layers.append(Layer(slides, first, qkv, qk_norm, out, second, gate_up, down))
    return LlamaForward(body, layers)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, count: int) -> Tensor:
    """Apply the rotary position embedding to the first `count` heads, in place."""
    halves = heads.view(len(heads), -1, *cos.shape[2:])[:, :count]
    swapped = halves.flip(2)
    halves.mul_(cos).addcmul_(swapped, sin)
    return heads


def _swiglu(both: Tensor) -> Tensor:
    gates, ups = both.chunk(2, 1)
    return silu(gates).mul_(ups)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, count: int) -> Tensor:
        ctx.mark_dirty(heads)
        ctx.rotation = cos, sin, count
        return _rotate(heads, cos, sin, count)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        cos, sin, count = ctx.rotation
        return _rotate(grad.clone(memory_format=torch.contiguous_format), cos, -sin, count), None, None, None


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, x: Tensor) -> Tensor:
        normed, length = norm.compute(x)
        ctx.save_for_backward(x, norm.weight, length)
        return normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, length = ctx.saved_tensors
        grad = (grad * weight).div_(length)
        return None, grad.addcmul_(x, torch.linalg.vecdot(grad, x)[..., None] / length.square(), value=-1)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _swiglu(both)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (both,) = ctx.saved_tensors
        grad_both = torch.empty_like(both)
        (gates, ups), (grad_gates, grad_ups) = both.chunk(2, 1), grad_both.chunk(2, 1)
        torch.ops.aten.silu_backward(torch.mul(grad, ups, out=grad_gates), gates, grad_input=grad_gates)
        torch.ops.aten.silu(gates, out=grad_ups).mul_(grad)
        return grad_both


_rotate_with_grad: Callable[..., Tensor] = _Rotary.apply
_norm_with_grad: Callable[..., Tensor] = _RMSNorm.apply
_swiglu_with_grad: Callable[..., Tensor] = _SwiGLU.apply
