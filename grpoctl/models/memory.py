"""An estimate of the memory that training takes, from a model's configuration alone."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from ..core.settings import ModelSettings, Settings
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


class Skeleton:
    """A model without its weights. `linear` leaves out the head, and `size` is the bytes of a number."""

    def __init__(self, config: Any, settings: ModelSettings) -> None:
        with torch.device("meta"):
            self.model = AutoModelForCausalLM.from_config(
                config.get_text_config(), trust_remote_code=settings.trust_remote_code
            )
        head, self.size = self.model.get_output_embeddings(), 4 if settings.dtype == "fp32" else 2
        self.linear = [layer for layer in self.model.modules() if isinstance(layer, nn.Linear) and layer is not head]
        quantised = sum(layer.weight.numel() for layer in self.linear) if settings.load_in_4bit else 0
        self.frozen_bytes = int(quantised * NF4_BYTES + (self.model.num_parameters() - quantised) * self.size)


def estimate(config: Any, settings: Settings, episode_tokens: int, there: int, beside: int = 0) -> Memory:
    """Estimate for a device of `there` bytes, as if every linear layer were adapted.

    `beside` is the bytes of another model's weights on that device.
    """
    skeleton, text = Skeleton(config, settings.model), config.get_text_config()
    model, size, total = skeleton.model, skeleton.size, skeleton.model.num_parameters()
    if settings.lora.enabled:
        adapted = sum(settings.lora.r * (layer.in_features + layer.out_features) for layer in skeleton.linear)
        weights, optimiser = beside + skeleton.frozen_bytes, 16 * adapted
    else:
        weights, optimiser = beside + 4 * total, 12 * total
    optimiser += 4 * (adapted if settings.lora.enabled else total) * settings.train.lag  # The copy that plays.
    kept = footprint(model, size, settings.lora.r if settings.lora.enabled else 0)
    sizes = usual_sizes(settings.train, settings.model.device, episode_tokens)
    if settings.model.device != "cpu":
        sizes = kept.fitted(sizes, episode_tokens, learners_share(there - weights - optimiser, settings.train))
    sizes = replace(sizes, tokens=max(settings.train.micro_batch_tokens or sizes.tokens, episode_tokens))
    rollout = settings.rollout
    episodes = min(rollout.max_concurrency, rollout.num_generations * settings.train.groups_per_step)
    sampler, episode = settings.sampler, episode_tokens * cached_numbers(text) * size
    cache = episodes * episode if sampler.kind == "local" else 0
    shares = sampler.kind != "local" and not sampler.servers and not sampler.devices
    server = total * size + episode + SERVER_BYTES if shares else 0
    activations, lag = kept.bytes_for(sizes), settings.train.lag
    return Memory(total, weights, optimiser, activations, cache, sizes.tokens, sizes.checkpointing, lag, server)
