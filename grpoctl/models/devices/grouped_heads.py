"""Keeping causal attention off SDPA's plain kernel, which holds a score for each pair of tokens in each head.

Of the fused kernels only FlashAttention takes fewer key heads than query heads, and it needs half precision and an
Ampere or later. So on a T4, or in fp32, the key heads are repeated for the memory-efficient kernel.
"""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention, enable_cudnn_sdp
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def for_a_fused_kernel(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values [batch, heads, tokens, width] for attention without a mask. One query needs no change."""
    repeats = query.shape[1] // key.shape[1]
    if query.is_cpu or repeats == 1 or query.shape[2] == 1:
        return key, value
    if query.is_cuda and can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, True, True)):
        return key, value
    return key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)


def sdpa(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any) -> Any:
    """transformers' attention, which repeats key heads itself only where there is a mask."""
    if mask is None and (repeated := for_a_fused_kernel(query, key, value))[0] is not key:
        module, (key, value) = SimpleNamespace(is_causal=getattr(module, "is_causal", True)), repeated
    return sdpa_attention_forward(module, query, key, value, mask, **kwargs)


def mend_sdpa() -> None:
    """Rule out cuDNN's kernel, and take the place of transformers' `sdpa`, since models ask for it by that name.

    From Hopper on torch prefers cuDNN, which builds a plan for each new length: once for each decoded token. The switch
    is the whole process's, so it is set for good. Set and reset around a pass, it would race with the other thread.
    """
    enable_cudnn_sdp(False)
    AttentionInterface.register("sdpa", sdpa)
