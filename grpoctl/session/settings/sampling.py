"""Which sampler a run uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...core.errors import UsageError
from ...core.layers import Layer
from ...core.progress import log
from ...core.settings import Settings
from ...rollout.endpoint import check_endpoint
from ...rollout.samplers.sampler import Sampler

if TYPE_CHECKING:
    from ...models.policy import Policy
    from ...rollout.samplers.servers import Server


def settled_sampler(settings: Settings, device: str) -> Layer:
    """Check the choice of sampler. `auto` stays where vLLM is worth a try, until that shows whether it starts."""
    sampler, quantised = settings.sampler, settings.model.load_in_4bit
    if settings.rollout.policy or (sampler.kind == "auto" and not sampler.servers and device != "cuda"):
        return {"sampler.kind": "local"}
    from ...rollout.samplers.vllm_process import find_vllm

    kind: str = sampler.kind
    if kind == "auto" and not (sampler.servers or (find_vllm(sampler) and not quantised)):
        kind = "local"
    elif kind == "auto" and (sampler.servers or sampler.devices):
        kind = "vllm"
    for url in sampler.servers:
        check_endpoint(url, None)
    if kind == "local" and sampler.servers:
        raise UsageError("--server is for --sampler vllm or sglang.")
    if kind in ("vllm", "sglang") and sampler.compile:
        log.warning("sampler.compile is for the local sampler, and does nothing for a server.")
    if kind == "sglang" and not sampler.servers:
        raise UsageError("--sampler sglang needs a running server: --server URL")
    if kind == "vllm" and not sampler.servers and not find_vllm(sampler):
        raise UsageError("There is no vllm program. Give --server URL, or in the checkout: pip install '.[vllm]'")
    if kind != "local" and quantised:
        log.warning("The server does not quantise as the learner does. Consider --set grpo.importance_sampling_cap=2")
    return {"sampler.kind": kind, "sampler.max_gap": sampler.max_gap or (0.5 if quantised else 0.1)}


def local_sampler(policy: "Policy", compiled: bool | None = False) -> Sampler:
    """Sample in this process. `compiled` is `sampler.compile`."""
    from ...models.decoding.proof import proven_decoder
    from ...rollout.samplers.row_sampler import RowSampler
    from ...rollout.samplers.tree_sampler import TreeSampler

    network = policy.network
    decoder = proven_decoder(network) if compiled or (compiled is None and network.device.type == "cuda") else None
    return TreeSampler(network, decoder) if network.shares_prefixes else RowSampler(network)


def server_sampler(
    held: ExitStack,
    settings: Settings,
    folder: Path,
    policy: Callable[[], "Policy"],
    save: Callable[[Path], None],
) -> Sampler:
    """Sample on the servers that the settings name, or on one that lives as long as `held`. `folder` is the run's."""
    from ...rollout.samplers import vllm_process as vllm
    from ...rollout.samplers.server_sampler import ServerSampler
    from ...rollout.samplers.server_sync import Sync, probe_context
    from ...rollout.samplers.servers import Sglang, Vllm

    sampler, kind = settings.sampler, Sglang if settings.sampler.kind == "sglang" else Vllm
    servers: list[Server] = [held.enter_context(closing(kind(url, sampler.timeout))) for url in sampler.servers]
    awake: Callable[[], AbstractContextManager[object]] = nullcontext
    if not servers:
        whole = policy().peft is None and not policy().is_base
        if whole and settings.model.device != "cuda" and getattr(policy().network.config, "tie_word_embeddings", False):
            raise UsageError("vLLM on a CPU does not reload a head tied to the embeddings. Use --sampler local.")
        context = settings.rollout.max_context and max(settings.rollout.max_context, probe_context(policy()))
        words = vllm.arguments(sampler, settings.model, context, policy().rank, _free_share(policy()))
        servers = [own := held.enter_context(vllm.running_vllm(sampler, words, folder / "vllm.log"))]
        if vllm.sleeps(sampler, settings.model):
            vllm.put_to_sleep(own)  # A resume begins with updates on stored episodes.
            awake = partial(vllm.awake, own)
    sync = Sync(folder / ".serving.partial", save, sampler.max_gap or 0.1)
    return held.enter_context(closing(ServerSampler(servers, sync, policy, awake, local_sampler)))


def _free_share(policy: "Policy") -> float:
    """The share of the GPU that is free, less the optimiser's two moments, which may be still to come."""
    import torch

    from ...models.sharding import own_part

    if policy.network.device.type != "cuda":
        return 1.0
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return (free - 2 * sum(own_part(weight).nbytes for weight in policy.trainable.values())) / total
