"""The forward pass of Llama-like models over prefix trees on a CPU, in a third of transformers' operations.

In decoding, each small operation finds the caches flushed by the weights, and together they cost as much as the matrix
products. In an update, this keeps fewer activations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from .attention import Growth, attend
from .linears import FusedLinear

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
LINEARS = {"self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"), "mlp": ("gate_proj", "up_proj", "down_proj")}


@dataclass(frozen=True)
class Layer:
    """`norms` are the weights of those before attention and before the MLP, then of the query's and key's, if any."""

    linears: Sequence[FusedLinear]
    norms: Sequence[Tensor]


class Lean:
    def __init__(self, model: Any, layers: Sequence[Layer]) -> None:
        self._body, self._layers, self._eps = model.base_model, layers, model.config.rms_norm_eps
        attention = self._body.layers[0].self_attn
        self._width, self._scale = attention.head_dim, attention.scaling

    def usable(self) -> bool:
        """Gradient checkpointing belongs to transformers' own layers."""
        return not (torch.is_grad_enabled() and self._body.layers[0].gradient_checkpointing)

    def __call__(self, ids: Tensor, positions: Tensor, growths: Sequence[Growth]) -> Tensor:
        """ids and positions [1, nodes] give hidden states [nodes, width]."""
        hidden, width, half = self._body.embed_tokens(ids)[0], self._width, self._width // 2
        cos, sin = (part[0, :, None] for part in self._body.rotary_emb(hidden, positions))
        sin = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)

        def heads(x: Tensor, rotate: bool = True, norm: Tensor | None = None) -> Tensor:
            x = x.view(1, len(x), -1, width)
            x = x if norm is None else self._norm(x, norm)
            return (torch.addcmul(x * cos, x.roll(half, -1), sin) if rotate else x).transpose(1, 2)

        training = torch.is_grad_enabled()
        for index, layer in enumerate(self._layers):
            query, key, value, out, gate, up, down = layer.linears
            first, second, query_norm, key_norm = (*layer.norms, None, None)[:4]
            x = self._norm(hidden, first)
            parts = heads(query(x), norm=query_norm), heads(key(x), norm=key_norm), heads(value(x), rotate=False)
            hidden = hidden + out(attend(growths, index, *parts, self._scale).reshape(len(x), -1))
            x = self._norm(hidden, second)
            gates, ups = gate(x), up(x)
            hidden = hidden + down(_gated(gates, ups) if training else silu(gates, True).mul_(ups))
        return self._norm(hidden, self._body.norm.weight)

    def _norm(self, x: Tensor, weight: Any) -> Tensor:
        return _normed(x, weight, self._eps) if x.requires_grad else rms_norm(x, weight.shape, weight, self._eps)


def lean(model: Any) -> Lean | None:
    """None unless every linear layer is fused, and the norms are plain and frozen."""
    if model.config.model_type not in MODEL_TYPES or model.config.hidden_act != "silu":
        return None
    layers, norms = [], [model.base_model.norm]
    for layer in model.base_model.layers:
        linears = [getattr(getattr(layer, part), name).forward for part, names in LINEARS.items() for name in names]
        own = [layer.input_layernorm, layer.post_attention_layernorm]
        own += [getattr(layer.self_attn, name) for name in ("q_norm", "k_norm") if hasattr(layer.self_attn, name)]
        layers.append(Layer(linears, [norm.weight for norm in own]))
        norms += own
    fused = all(isinstance(linear, FusedLinear) for layer in layers for linear in layer.linears)
    plain = all(type(norm).__name__.endswith("RMSNorm") and not norm.weight.requires_grad for norm in norms)
    return Lean(model, layers) if fused and plain else None


class _Normed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(x, weight, inverse)
        normed: Tensor = (x * inverse).mul_(weight)
        return normed

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Any:
        x, weight, inverse = ctx.saved_tensors
        slope = slope * weight
        along = (slope * x).mean(-1, keepdim=True) * inverse**3
        return slope.mul_(inverse).addcmul_(x, along, value=-1), None, None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, ups: Tensor) -> Tensor:
        ctx.save_for_backward(gates, ups)
        return silu(gates).mul_(ups)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Any:
        gates, ups = ctx.saved_tensors
        return torch.ops.aten.silu_backward(slope * ups, gates), silu(gates).mul_(slope)


_normed: Callable[..., Tensor] = _Normed.apply
_gated: Callable[..., Tensor] = _Gated.apply
