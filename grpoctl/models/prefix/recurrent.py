"""Convolutional, Mamba-2 and gated-delta layers over prefix trees, by their own code on transformers' cache."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import Cache, LinearAttentionLayer

from ..base import cache_argument
from .attention import NewNodes
from .runs import SHORTEST, Runs
from .states import Memory
from .tree import PrefixTree

LEAST_CHUNK = 64


class TreeMixer:
    """Stands in for a recurrent layer's `forward`. A pass that brings `runs` calls that for each batch of them."""

    def __init__(self, layer: Any, states: int) -> None:
        self._layer, self._states, self._cache_name = layer, states, cache_argument(layer)

    def __call__(self, hidden_states: Tensor, *args: Any, runs: Runs | None = None, **kwargs: Any) -> Any:
        if runs is None:
            return type(self._layer).forward(self._layer, hidden_states, *args, **kwargs)
        scans = hidden_states.is_cpu and hasattr(self._layer, "A_log")
        mix = self._mix_twice if scans and torch.is_grad_enabled() else self._mix
        return runs.through(self, mix, hidden_states[0])[None]

    def _mix_twice(self, inputs: Tensor, before: Memory) -> tuple[Tensor, Memory]:
        """Mix again in the backward pass. A CPU has no fused scan, and torch's keeps more than all other layers do."""

        def mix(inputs: Tensor) -> tuple[Tensor, Memory]:
            return self._mix(inputs, {name: tensor.clone() for name, tensor in before.items()})

        mixed: tuple[Tensor, Memory] = checkpoint(mix, inputs, use_reentrant=False)
        return mixed

    def _mix(self, inputs: Tensor, before: Memory) -> tuple[Tensor, Memory]:
        handover = Handover(before, self._states)
        cache = Cache(layers=[handover] * (self._layer.layer_idx + 1))
        with _chunks_for(self._layer, inputs.shape[1]):
            return self(inputs, **{self._cache_name: cache}), handover.memory()


class Handover(LinearAttentionLayer):  # type: ignore[misc]
    """A layer's cache that starts from `memory`, which it may overwrite, and lets gradients through."""

    def __init__(self, memory: Memory, states: int) -> None:
        super().__init__(number_of_states=states)
        for (kind, index), tensor in memory.items():
            if kind == "recurrent":
                self.update_recurrent_state(tensor, index)
            else:
                self.conv_states[index], self.conv_kernel_size[index] = tensor, tensor.shape[-1]
                self.is_conv_states_initialized[index] = self.has_previous_state[index] = True

    def update_recurrent_state(self, recurrent_states: Tensor, state_idx: int = 0, **_: Any) -> Tensor:
        """transformers copies into the last state, which the backward pass still needs."""
        self.recurrent_states[state_idx], self.is_recurrent_states_initialized[state_idx] = recurrent_states, True
        return recurrent_states

    def memory(self) -> Memory:
        kinds = {"conv": self.conv_states, "recurrent": self.recurrent_states}
        return {(kind, at): one for kind, held in kinds.items() for at, one in held.items() if one is not None}


@contextmanager
def _chunks_for(layer: Any, tokens: int) -> Iterator[None]:
    """Mamba-2 pads its input to whole chunks, usually of 256 tokens, and their size does not change its result."""
    with ExitStack() as undo:
        if usual := getattr(layer, "chunk_size", None):
            undo.callback(setattr, layer, "chunk_size", usual)
            layer.chunk_size = min(usual, max(LEAST_CHUNK, 1 << (tokens - 1).bit_length()))
        yield


def branch_mixers(model: Any) -> None:
    """Give a `TreeMixer` to each layer that has a convolution and a place in the cache, as all recurrent ones do."""
    states = getattr(model.config.get_text_config(), "number_of_conv_states", 1)
    for layer in model.modules():
        convolves = any(isinstance(child, nn.Conv1d) for child in layer.children())
        if convolves and hasattr(layer, "layer_idx") and "forward" not in layer.__dict__:
            layer.forward = TreeMixer(layer, states)


def tree_mixers(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer.forward, TreeMixer)]


@contextmanager
def checking_gradients(model: Any, agree: Callable[[Tensor, Tensor], bool]) -> Iterator[list[bool]]:
    """During the passes within, note for one mixer of each class whether gradients flow back through its state.

    A GPU's kernel may drop them. The check runs inside a pass, because only then are a sharded layer's weights whole.
    """
    verdicts: list[bool] = []

    def check(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        verdicts.append(all(map(agree, *_both_ways(layer.forward, args[0] if args else kwargs["hidden_states"]))))

    with ExitStack() as hooks:
        for layer in {type(layer): layer for layer in tree_mixers(model)}.values():
            hooks.enter_context(layer.register_forward_pre_hook(check, with_kwargs=True))
        yield verdicts


@torch.enable_grad()
def _both_ways(mixer: TreeMixer, like: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Two branches' outputs on noise, and their gradient for the prefix: as a tree, and row by row."""
    tree, generator = PrefixTree(), torch.Generator().manual_seed(0)
    paths: list[list[int]] = [[], []]
    tree.extend(paths[0], [0] * SHORTEST + [1] * 6)
    tree.extend(paths[1], [0] * SHORTEST + [2])
    inputs, upstream = torch.randn((2, len(tree), like.shape[-1]), generator=generator).to(like)
    inputs = inputs.clone().requires_grad_()
    ours = mixer(inputs[None], runs=Runs([NewNodes(tree)], like.device))[0, SHORTEST:]
    plain = torch.cat([mixer(inputs[path][None])[0, SHORTEST:] for path in paths])
    return [
        (out.detach(), torch.autograd.grad((out * upstream[SHORTEST:]).sum(), inputs)[0][:SHORTEST])
        for out in (ours, plain)
    ]
