"""An estimate of the memory that training takes, from a model's configuration alone."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from ..core.settings import Settings
from .devices.footprint import cached_numbers, footprint, learners_share, usual_sizes

NF4_BYTES = 0.5625  # Four bits, and an fp32 scale for each 64 weights.
SERVER_BYTES = 1_500_000_000  # A guess at vLLM's own CUDA context, graphs and activations.


@dataclass(frozen=True)
class Memory:
    """One process's memory in bytes. `cache` is the local sampler's, and without a `lag` is freed before `activations`.

    Those are for `micro_batch_tokens` and `gradient_checkpointing`, as the learner would choose them.
    `server` is the least for a vLLM that shares the device, and sleeps during updates: weights and one episode's cache.
    """

    parameters: int
    weights: int
    optimiser: int
    activations: int
    cache: int
    micro_batch_tokens: int
    gradient_checkpointing: bool
    lag: int
    server: int

    @property
    def peak(self) -> int:
        return self.weights + self.optimiser + (sum if self.lag else max)([self.activations, self.cache, self.server])


def estimate(config: Any, settings: Settings, episode_tokens: int, there: int) -> Memory:
    """Estimate for a device of `there` bytes, as if every linear layer were adapted."""
    text = config.get_text_config()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(text, trust_remote_code=settings.model.trust_remote_code)
    head, size = model.get_output_embeddings(), 4 if settings.model.dtype == "fp32" else 2
    linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer is not head]
    total = model.num_parameters()
    quantised = sum(layer.weight.numel() for layer in linear) if settings.model.load_in_4bit else 0
    if settings.lora.enabled:
        adapted = sum(settings.lora.r * (layer.in_features + layer.out_features) for layer in linear)
        weights, optimiser = quantised * NF4_BYTES + (total - quantised) * size, 16 * adapted
    else:
        weights, optimiser = 4 * total, 12 * total
    optimiser += 4 * (adapted if settings.lora.enabled else total) * settings.train.lag  # The copy that plays.
    kept = footprint(model, size, settings.lora.r if settings.lora.enabled else 0)
    sizes = usual_sizes(settings.train, settings.model.device, episode_tokens)
    if settings.model.device != "cpu":
        sizes = kept.fitted(sizes, episode_tokens, learners_share(there - int(weights) - optimiser, settings.train))
    sizes = replace(sizes, tokens=max(settings.train.micro_batch_tokens or sizes.tokens, episode_tokens))
    rollout = settings.rollout
    episodes = min(rollout.max_concurrency, rollout.num_generations * settings.train.groups_per_step)
    sampler, episode = settings.sampler, episode_tokens * cached_numbers(text) * size
    cache = episodes * episode if sampler.kind == "local" else 0
    shares = sampler.kind != "local" and not sampler.servers and not sampler.devices
    server = total * size + episode + SERVER_BYTES if shares else 0
    activations, lag = kept.bytes_for(sizes), settings.train.lag
    return Memory(total, int(weights), optimiser, activations, cache, sizes.tokens, sizes.checkpointing, lag, server)
