"""Giving a server the policy's weights, and proving that it runs them."""

import shutil
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...core.errors import RunError
from ...core.progress import log
from ...models.adapters import name_for_whole_model
from ...models.policy import Policy
from .sampler import Decoding, Request
from .servers import Server, Unreachable

QUESTION = [{"role": "user", "content": "Tell me something surprising."}]
# Not 1, so that a server that reports log-probs from before the temperature fails the probe.
TEMPERATURE, TOKENS = 0.7, 12
CANARY_SHIFT = 1.0


@dataclass(frozen=True)
class Probe:
    """A reply that a server sampled, with its log-probs there and in the learner."""

    ids: list[int]
    theirs: Tensor
    ours: Tensor


def _apart(a: Tensor, b: Tensor) -> float:
    return float((a - b).abs().mean())


class Sync:
    """Keeps servers on the policy's weights, which `save` writes. They must see `scratch` at the same path."""

    def __init__(self, scratch: Path, save: Callable[[Path], None], max_gap: float) -> None:
        self._scratch, self._save, self._max_gap = scratch, save, max_gap
        self.adapter: str | None = None
        self._version: int | None = None
        self._probes: dict[Server, Probe] = {}

    def update(self, servers: list[Server], policy: Policy) -> None:
        """Send a new version to each server. One that does not answer is taken off the list, unless it is the last."""
        if policy.version == self._version:
            return
        if self._version is None and policy.peft is not None:
            self._send_canary(servers, policy)
        self._send(servers, policy, self._max_gap)
        self._version = policy.version

    def withdraw(self, servers: Sequence[Server]) -> None:
        for server in servers if self.adapter else ():
            with suppress(Unreachable, RunError):
                server.unload_adapter(self.adapter or "")
        self.adapter = None
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _send(self, servers: list[Server], policy: Policy, max_gap: float) -> None:
        """Load the policy under a new name, since a server's prefix cache knows an adapter only by its name."""
        self.withdraw(servers)
        folder = self._scratch / f"grpoctl-{uuid.uuid4().hex[:12]}"
        if not policy.is_base:
            folder.mkdir(parents=True)
            self._save(folder)
        if policy.peft is not None:
            self.adapter = folder.name
            if policy.base.config.get_text_config() is not policy.base.config:
                name_for_whole_model(folder)
        for server in list(servers):
            try:
                if not policy.is_base:
                    server.load_adapter(self.adapter, folder) if self.adapter else server.load_weights(folder)
                self._prove(server, policy, max_gap)
            except Unreachable as error:
                if len(servers) == 1:
                    raise
                log.warning(f"Going on without {error}")
                servers.remove(server)

    @torch.no_grad()
    def _send_canary(self, servers: list[Server], policy: Policy) -> None:
        """Test the servers with a LoRA far from the policy, since a new or slight one proves nothing."""
        weights = {name: weight for name, weight in policy.network.model.named_parameters() if "lora_B" in name}
        kept = {name: weight.clone() for name, weight in weights.items()}
        ids = _prompt(policy)[-TOKENS:]
        before, stream = _logprobs(policy, ids), torch.Generator().manual_seed(0)
        try:
            for doubling in range(8):
                for name, weight in kept.items():
                    noise = torch.randn(weight.shape, generator=stream).to(weight) * 0.01 * 2**doubling
                    weights[name].copy_(weight + noise)
                if _apart(_logprobs(policy, ids), before) > CANARY_SHIFT:
                    break
            self._send(servers, policy, max(self._max_gap, CANARY_SHIFT / 4))
        finally:
            for name, weight in kept.items():
                weights[name].copy_(weight)

    def _prove(self, server: Server, policy: Policy, max_gap: float) -> None:
        request = Request(None, _prompt(policy), TOKENS, 0, Decoding(TEMPERATURE))
        ids, logprobs = server.generate(request, self.adapter).result()
        if max(ids) >= policy.network.config.vocab_size:
            raise RunError(f"Sync error: {server.url} serves another model than {policy.base.name}.")
        last, probe = self._probes.get(server), Probe(ids, torch.tensor(logprobs), _logprobs(policy, ids))
        if not (gap := _apart(probe.theirs, probe.ours)) <= max_gap:
            raise RunError(
                f"Sync error: {server.url} does not run our policy. Its log-probs are {gap:.3g} from the learner's "
                f"(sampler.max_gap is {max_gap:g}).\nCheck its model and its --logprobs-mode. If it cannot serve this "
                "adapter, use --sampler local."
            )
        # A step moves the policy by less than the gap allows. But if the learner moved, the server must have too.
        moved = _apart(probe.ours, last.ours) if last and last.ids == ids else 0.0
        noise = max(_apart(last.theirs, last.ours), 1e-4) if last else 0.0
        if last and moved > 4 * noise and _apart(probe.theirs, last.theirs) < moved / 4:
            raise RunError(f"Sync error: {server.url} took the new weights, but still serves the old ones.")
        self._probes[server] = probe


def _prompt(policy: Policy) -> list[int]:
    return list(policy.base.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False))


@torch.no_grad()
def _logprobs(policy: Policy, reply: list[int]) -> Tensor:
    ids = _prompt(policy) + reply
    return policy.network.logprobs([(ids, range(len(ids) - len(reply), len(ids)))], TEMPERATURE).cpu()
