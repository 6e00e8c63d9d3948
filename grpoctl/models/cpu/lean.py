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

from ..prefix.attention import Growth
from .lean_attention import Plan
from .linears import FusedLinear, joined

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
        self.weight, self._least = weight.detach() * math.sqrt(width), torch.tensor(math.sqrt(width * eps))

    def __call__(self, x: Tensor) -> Tensor:
        return _normed(self, x) if x.requires_grad else self.compute(x)[0]

    def compute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        length = torch.linalg.vector_norm(x, 2, -1, True).hypot_(self._least)
        return x.mul(self.weight).div_(length), length


class Layer(NamedTuple):
    """`heads_norm` is for the queries and keys, in models that have one."""

    first_norm: Norm
    heads: FusedLinear
    heads_norm: Norm | None
    out: FusedLinear
    second_norm: Norm
    gates_and_ups: FusedLinear
    down: FusedLinear


class Lean:
    def __init__(self, model: Any, layers: Sequence[Layer]) -> None:
        self._body, self.layers, config = model.base_model, layers, model.config
        self._norm = Norm(self._body.norm.weight, config.rms_norm_eps)
        self._heads, self._key_heads = config.num_attention_heads, config.num_key_value_heads
        self._scale = self._body.layers[0].self_attn.scaling

    def __call__(self, ids: Tensor, positions: Tensor, growths: Sequence[Growth], wanted: Tensor | None) -> Tensor:
        """ids and positions [1, nodes] give the hidden states [nodes, width] of all nodes, or of those `wanted`."""
        hidden: Tensor = self._body.embed_tokens(ids)[0]
        nodes, turned = len(hidden), self._heads + self._key_heads
        cos, sin = (part.view(nodes, 1, 2, -1) for part in self._body.rotary_emb(hidden, positions))
        sin = sin * torch.tensor([[-1.0], [1.0]])
        plans = [Plan(growth.branches, self._heads // self._key_heads) for growth in growths]
        training = torch.is_grad_enabled()
        for index, layer in enumerate(self.layers):
            heads = layer.heads(layer.first_norm(hidden))
            if layer.heads_norm:
                first, values = heads.view(nodes, turned + self._key_heads, -1).split([turned, self._key_heads], 1)
                heads = torch.cat([layer.heads_norm(first).flatten(1), values.flatten(1)], 1)
            heads = (_rotated if training else _rotate)(heads, cos, sin, turned)
            mixed = self._attend(heads, index, growths, plans)
            if wanted is not None and layer is self.layers[-1]:  # No later layer reads the others.
                hidden, mixed = hidden.index_select(0, wanted), mixed.index_select(0, wanted)
            hidden = layer.out(mixed).add_(hidden)
            both = layer.gates_and_ups(layer.second_norm(hidden))
            hidden = layer.down(_gated(both) if training else _gate(both)).add_(hidden)
        return self._norm(hidden)

    def _attend(self, heads: Tensor, layer: int, growths: Sequence[Growth], plans: Sequence[Plan]) -> Tensor:
        """The query, key and value heads [nodes, all their widths] give [nodes, the query heads' widths]."""
        outputs, shared = [], self._key_heads
        parts = heads.split([growth.size for growth in growths]) if len(growths) > 1 else [heads]
        for growth, plan, part in zip(growths, plans, parts, strict=True):
            part = part.view(1, growth.size, self._heads + 2 * shared, -1)
            queries, pairs = part.split_with_sizes([self._heads, 2 * shared], 2)
            width, pairs = part.shape[-1], pairs.transpose(1, 2)
            pairs = pairs.contiguous() if growth.store is None else growth.store.append(layer, growth.start, pairs)
            rows = queries.view(growth.size, shared, -1).transpose(0, 1).reshape(1, shared, -1, width)
            output = plan.attend(rows, pairs, self._scale)
            outputs.append(output.reshape(shared, growth.size, -1).transpose(0, 1).reshape(growth.size, -1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def lean(model: Any) -> Lean | None:
    """None unless every linear layer is fused, and the norms are plain and frozen."""
    config = model.config
    if config.model_type not in MODEL_TYPES or config.hidden_act != "silu":
        return None
    if model.base_model.rotary_emb.rope_type == "longrope":  # A prompt alone would be turned by other angles.
        return None
    norms = [module for name, module in model.base_model.named_modules() if name.endswith("norm")]
    if any(not type(norm).__name__.endswith("RMSNorm") or norm.weight.requires_grad for norm in norms):
        return None
    layers = []
    for layer in model.base_model.layers:
        stacks = [[layer.get_submodule(name).forward for name in names] for names in LINEARS]
        if not all(isinstance(linear, FusedLinear) for stack in stacks for linear in stack):
            return None
        heads, out, gates_and_ups, down = map(joined, stacks)
        own, heads_norm = layer.self_attn, None
        if hasattr(own, "q_norm"):
            weights = [own.q_norm.weight] * config.num_attention_heads + [
                own.k_norm.weight
            ] * config.num_key_value_heads
            heads_norm = Norm(torch.stack(weights), config.rms_norm_eps)
        first, second = (
            Norm(n.weight, config.rms_norm_eps) for n in (layer.input_layernorm, layer.post_attention_layernorm)
        )
        layers.append(Layer(first, heads, heads_norm, out, second, gates_and_ups, down))
    return Lean(model, layers)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, count: int) -> Tensor:
    """Turn the first `count` heads by their positions, in place."""
    halves = heads.view(len(heads), -1, *cos.shape[2:])[:, :count]
    swapped = halves.flip(2)
    halves.mul_(cos).addcmul_(swapped, sin)
    return heads


def _gate(both: Tensor) -> Tensor:
    gates, ups = both.chunk(2, 1)
    return silu(gates).mul_(ups)


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, count: int) -> Tensor:
        ctx.mark_dirty(heads)
        ctx.turn = cos, sin, count
        return _rotate(heads, cos, sin, count)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Any:
        cos, sin, count = ctx.turn
        return _rotate(slope.clone(memory_format=torch.contiguous_format), cos, -sin, count), None, None, None


class _Normed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, x: Tensor) -> Tensor:
        normed, length = norm.compute(x)
        ctx.save_for_backward(x, norm.weight, length)
        return normed

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Any:
        x, weight, length = ctx.saved_tensors
        slope = (slope * weight).div_(length)
        return None, slope.addcmul_(x, torch.linalg.vecdot(slope, x)[..., None] / length.square(), value=-1)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _gate(both)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Any:
        (both,) = ctx.saved_tensors
        to_both = torch.empty_like(both)
        (gates, ups), (to_gates, to_ups) = both.chunk(2, 1), to_both.chunk(2, 1)
        torch.ops.aten.silu_backward(torch.mul(slope, ups, out=to_gates), gates, grad_input=to_gates)
        torch.ops.aten.silu(gates, out=to_ups).mul_(slope)
        return to_both


_rotated: Callable[..., Tensor] = _Rotated.apply
_normed: Callable[..., Tensor] = _Normed.apply
_gated: Callable[..., Tensor] = _Gated.apply
