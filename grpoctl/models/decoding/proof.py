"""Compiling the decoding step, and keeping it only if it gives what the plain step does."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...core.progress import log
from ..network import Network
from ..prefix.attention import NewNodes
from ..prefix.tree import PrefixTree
from ..probing import perturbed
from .compiled import CompiledDecoder, CompiledStep
from .plain import Decoder, PlainDecoder
from .step import MIN_LENGTH

# A short prompt, on which a wrong key shows, and one whose paths outgrow the first padded length.
PROMPTS = (3, MIN_LENGTH - 7)
LONGEST_WINDOW = 4096  # Longer ones stand for none, as Phi-3's does.
# How many members of each prompt get a token. Each padded size is met again, which on a GPU replays its graph.
MEMBERS = (2, 2, 6, 6, 3, 1, 6, 2, 2, 6, 6, 2)

_steps: WeakKeyDictionary[Network, CompiledStep] = WeakKeyDictionary()


@dataclass(frozen=True)
class Proof:
    """`gap` is the relative error of the hidden states, or None if the step did not run. See `step.obstacle`."""

    step: CompiledStep
    gap: float | None


def proven_decoder(network: Network) -> Decoder:
    """The compiled decoder, or the plain one if that fails its proof, which is made once for a network."""
    if network not in _steps:
        _steps[network] = prove_step(network).step
    return PlainDecoder(network) if _steps[network].obstacle else CompiledDecoder(network, _steps[network])


@torch.inference_mode()
def prove_step(network: Network, backend: Any = "inductor") -> Proof:
    """Compile the step and compare it with the plain one. A step that fails is dropped, with one line.

    Any LoRA is disturbed meanwhile, so nothing else may be using the network. A process can compile for eight kinds
    of model, and for more after `torch.compiler.reset()`.
    """
    step = CompiledStep(network.device, backend)
    if obstacle := _known_obstacle(network):
        step.drop(obstacle)
        return Proof(step, None)
    log.info("Compiling the decoding step, which can take minutes. To go without: --set sampler.compile=false")
    decoder = CompiledDecoder(network, step)
    tree, store = PrefixTree(), decoder.store()
    tree.extend([], [0, 0])
    decoder.grow([NewNodes(tree, 0, store)])
    decoder.warm_up()
    if step.obstacle:
        return Proof(step, None)
    with perturbed(network.model):  # After compiling, so that a graph that holds on to old weights fails.
        ours, plain = (_decoded(network, each).float() for each in (decoder, PlainDecoder(network)))
    if step.obstacle:
        return Proof(step, None)
    # A step counts by its median, because in half precision rounding sends the odd token to another expert.
    errors = ((ours - plain).norm(dim=-1) / plain.norm(dim=-1)).split([n for n in MEMBERS for _ in _prompts(network)])
    gap = float(torch.stack([error.quantile(0.5) for error in errors]).max())
    if not gap <= (1e-3 if network.dtype == torch.float32 else 0.15):
        step.drop(f"it is {gap:.1%} away from the plain step")
    return Proof(step, gap)


def _known_obstacle(network: Network) -> str | None:
    if network.sharded:
        return "the model is sharded"
    if not network.shares_prefixes:
        return "prefixes are not shared"
    return "the model has recurrent layers" if network.recurrent else None


def _prompts(network: Network) -> list[int]:
    """The lengths of `PROMPTS`, and of one that a sliding window does not span."""
    window = getattr(network.config, "sliding_window", None) or 0
    return [*PROMPTS, 2 * window] if max(PROMPTS) // 2 < window <= LONGEST_WINDOW else list(PROMPTS)


def _decoded(network: Network, decoder: Decoder) -> Tensor:
    """The hidden states of random tokens that are added to a few trees, step by step and tree by tree."""
    generator = torch.Generator().manual_seed(0)

    def draw(count: int) -> list[int]:
        return torch.randint(network.config.vocab_size, (count,), generator=generator).tolist()

    groups = []
    for length in _prompts(network):
        tree, store = PrefixTree(), decoder.store()
        tree.extend([], draw(length))
        decoder.grow([NewNodes(tree, 0, store)])
        groups.append((tree, store, [list(range(length)) for _ in range(max(MEMBERS))]))
    states = []
    for count in MEMBERS:
        new_nodes = []
        for tree, store, paths in groups:
            start = len(tree)
            for path in paths[:count]:
                tree.extend(path, draw(1))
            new_nodes.append(NewNodes(tree, start, store))
        decoder.grow([new for new in new_nodes if new.size])
        states.append(decoder.hidden([(store, path[-1]) for _, store, paths in groups for path in paths[:count]]))
    return torch.cat(states)
