"""Giving a server the policy's weights, and proving that it runs them."""

import shutil
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from ...core.errors import RunError
from ...core.progress import log
from ...models.adapters import name_for_whole_model
from ...models.base import vision_modules
from ...models.policy import Policy
from .probes import TOKENS, Probe, drawn_until, gap, left_behind
from .sampler import Decoding, Request
from .servers import Server, Unreachable

QUESTION = [{"role": "user", "content": "Tell me something surprising."}]
TEMPERATURE = 0.7  # Not 1, so that a server that reports log-probs from before the temperature fails the probe.
CANARY_SHIFT, CANARY_REPLIES = 1.0, 8


@dataclass(frozen=True)
class Canary:
    """A distorted LoRA, and the gap from the policy that a server has when it runs it."""

    folder: Path
    distance: float


class Sync:
    """Keeps servers on the policy's weights, which `save` writes. They must see `scratch` at the same path.

    A step moves a LoRA by less than rounding does, so a server that kept the last one would pass any probe. Each
    version therefore follows a canary, which is far from them all.
    """

    def __init__(self, scratch: Path, save: Callable[[Path], None], max_gap: float) -> None:
        self._scratch, self._save, self._max_gap = scratch, save, max_gap
        self.adapter: str | None = None
        self._version: int | None = None
        self._canary: Canary | None = None
        self._probes: dict[Server, Probe] = {}

    def update(self, servers: list[Server], policy: Policy) -> None:
        """Send a new version to each server. One that does not answer is taken off the list, unless it is the last."""
        if policy.version == self._version:
            return
        if policy.peft is not None and self._canary:
            self._send(servers, policy, self._canary.folder, partial(self._require_far, self._canary.distance / 3))
        elif policy.peft is not None:
            self._canary = self._first_canary(servers, policy)
        self._send(servers, policy, None if policy.is_base else self._write(policy, "policy"), self._require_policy)
        self._version = policy.version

    def withdraw(self, servers: Sequence[Server]) -> None:
        self._unload(servers)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _unload(self, servers: Sequence[Server]) -> None:
        for server in servers if self.adapter else ():
            with suppress(Unreachable, RunError):
                server.unload_adapter(self.adapter or "")
        self.adapter = None

    def _write(self, policy: Policy, shelf: str) -> Path:
        """Save the policy at a new path, in place of the last on its `shelf`."""
        shutil.rmtree(self._scratch / shelf, ignore_errors=True)
        (folder := self._scratch / shelf / _new_name()).mkdir(parents=True)
        self._save(folder)
        multimodal = policy.base.config.get_text_config() is not policy.base.config
        if policy.peft is not None and multimodal and not vision_modules(policy.network.model):
            name_for_whole_model(folder)
        return folder

    def _send(
        self, servers: list[Server], policy: Policy, folder: Path | None, prove: Callable[[Server, Policy], None]
    ) -> None:
        """Load `folder` under a new name, since a server's prefix cache knows an adapter only by its name."""
        self._unload(servers)
        self.adapter = None if policy.peft is None else _new_name()
        for server in list(servers):
            try:
                if folder:
                    server.load_adapter(self.adapter, folder) if self.adapter else server.load_weights(folder)
                prove(server, policy)
            except Unreachable as error:
                if len(servers) == 1:
                    raise
                log.warning(f"Going on without {error}")
                servers.remove(server)

    @torch.no_grad()
    def _first_canary(self, servers: list[Server], policy: Policy) -> Canary:
        """Make the canary, and hold the servers to it as closely as its greater rounding allows."""
        weights = {name: weight for name, weight in policy.network.model.named_parameters() if "lora_B" in name}
        kept = {name: weight.clone() for name, weight in weights.items()}
        probes: list[Probe] = []

        def prove(server: Server, policy: Policy) -> None:
            self._require_near(max(self._max_gap, CANARY_SHIFT / 4), server, policy)
            probes.extend([] if probes else self._draw(server, policy, range(CANARY_REPLIES)))

        ids = _prompt(policy)[-TOKENS:]
        [before], stream = _logprobs(policy, [ids]), torch.Generator().manual_seed(0)
        try:
            for doubling in range(8):
                for name, weight in kept.items():
                    noise = torch.randn(weight.shape, generator=stream).to(weight) * 0.01 * 2**doubling
                    weights[name].copy_(weight + noise)
                if gap([Probe(ids, before, *_logprobs(policy, [ids]))]) > CANARY_SHIFT:
                    break
            self._send(servers, policy, folder := self._write(policy, "canary"), prove)
        finally:
            for name, weight in kept.items():
                weights[name].copy_(weight)
        return Canary(folder, gap(_scored(policy, [(probe.ids, probe.theirs) for probe in probes])))

    def _require_policy(self, server: Server, policy: Policy) -> None:
        last, self._probes[server] = self._probes.get(server), self._require_near(self._max_gap, server, policy)
        if last and left_behind(last, self._probes[server]):
            raise _stale(server)

    def _require_near(self, most: float, server: Server, policy: Policy) -> Probe:
        probes = drawn_until(partial(self._draw, server, policy), lambda apart: apart <= most)
        if not gap(probes) <= most:
            raise RunError(
                f"Sync error: {server.url} does not run our policy. Its log-probs are {gap(probes):.3g} from the "
                f"learner's (sampler.max_gap is {self._max_gap:g}).\nCheck its model and its --logprobs-mode. If it "
                "cannot serve this adapter, use --sampler local."
            )
        return probes[0]

    def _require_far(self, least: float, server: Server, policy: Policy) -> None:
        if gap(drawn_until(partial(self._draw, server, policy), lambda apart: apart >= least)) < least:
            raise _stale(server)

    def _draw(self, server: Server, policy: Policy, seeds: range) -> list[Probe]:
        prompt, decoding = _prompt(policy), Decoding(TEMPERATURE)
        asked = [server.generate(Request(None, prompt, TOKENS, seed, decoding), self.adapter) for seed in seeds]
        replies = [future.result() for future in asked]
        if max(max(ids) for ids, _ in replies) >= policy.network.config.vocab_size:
            raise RunError(f"Sync error: {server.url} serves another model than {policy.base.name}.")
        return _scored(policy, replies)


def probe_context(policy: Policy) -> int:
    """The context that a server needs to be probed."""
    return len(_prompt(policy)) + TOKENS


def _new_name() -> str:
    return f"grpoctl-{uuid.uuid4().hex[:12]}"


def _stale(server: Server) -> RunError:
    return RunError(f"Sync error: {server.url} took the new weights, but still serves the old ones.")


def _prompt(policy: Policy) -> list[int]:
    return list(policy.base.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False))


def _scored(policy: Policy, replies: Sequence[tuple[Sequence[int], Sequence[float]]]) -> list[Probe]:
    ours = _logprobs(policy, [ids for ids, _ in replies])
    return [Probe(*reply, logprobs) for reply, logprobs in zip(replies, ours, strict=True)]


@torch.no_grad()
def _logprobs(policy: Policy, replies: Sequence[Sequence[int]]) -> list[list[float]]:
    prompt = _prompt(policy)
    rows = [([*prompt, *ids], range(len(prompt), len(prompt) + len(ids))) for ids in replies]
    return [part.tolist() for part in policy.network.logprobs(rows, TEMPERATURE).cpu().split([*map(len, replies)])]
