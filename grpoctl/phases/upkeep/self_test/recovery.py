"""Running out of memory: for real with CUDA, by capping this process, and elsewhere by an injected error."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar
from unittest.mock import patch

import torch

from ....learning.batches import Example
from ....models.network import Network
from ....models.probing import perturbed
from ....rollout.samplers.sampler import Decoding, Request
from ....session.settings.sampling import local_sampler
from .checks import Case, Dropped, Outcome, Skipped, gb
from .gaps import judged
from .messages import drops
from .random_models import free_device, load_policy, on_a_model, random_ids
from .sampling import finish, sampler_gaps
from .update import both_passes, learner_for

T = TypeVar("T")

SHARE = 0.5  # Of what the work took with ample memory.


@on_a_model
def sampling(case: Case, compiled: bool = False) -> Outcome:
    policy = load_policy(case)
    sampler = local_sampler(policy, compiled)

    def sample() -> list[Request]:
        requests = [
            Request(n, random_ids(case, case.tokens(512), n), 16, n, Decoding()) for n in range(case.tokens(32))
        ]
        with sampler.serving():
            finish(sampler, requests)
        return requests

    with perturbed(policy.network.model):
        _, requests, how = _ample_then_short(case, policy.network, sample)
        gaps = sampler_gaps(policy.network, requests)
    if compiled and any("Decoding" in message for message in drops()):
        raise Dropped("The compiled step")
    return judged(case, gaps, how)


@on_a_model
def update(case: Case) -> Outcome:
    length, reply = case.tokens(384), case.tokens(64)
    examples = [Example(n, [(random_ids(case, length, n), range(length - reply, length))]) for n in range(8)]
    learner = learner_for(load_policy(case), tokens=4 * length)
    ample, short, how = _ample_then_short(case, learner.policy.network, lambda: both_passes(learner, examples))
    return judged(case, short.gaps(ample), how)


def _ample_then_short(case: Case, network: Network, work: Callable[[], T]) -> tuple[T, T, str]:
    """The results of `work` with enough memory and with too little, and how it came to have too little."""
    if case.device != "cuda":
        return work(), _injected(network, work), "the error was injected, and memory did not really run out"
    free_device(case)
    torch.cuda.reset_peak_memory_stats()
    ample, peak = work(), torch.cuda.max_memory_allocated()
    free_device(case)
    # The cap is on what torch reserves, which includes the gaps between the weights.
    cap = torch.cuda.memory_reserved() + SHARE * (peak - torch.cuda.memory_allocated())
    fraction, before = torch.cuda.get_per_process_memory_fraction(), torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(min(cap / torch.cuda.mem_get_info()[1], fraction))
    try:
        short = work()
    finally:
        torch.cuda.set_per_process_memory_fraction(fraction)
    if not (times := torch.cuda.memory_stats()["num_ooms"] - before):
        raise Skipped(f"Memory did not run out under a cap of {gb(cap)}, though the work had taken {gb(peak)}.")
    return ample, short, f"memory ran out {times} times under a cap of {gb(cap)}"


def _injected(network: Network, work: Callable[[], T]) -> T:
    """Fail the second use of the head, when there is already something to lose."""
    logits, calls = network.logits, itertools.count(1)

    def failing(hidden: Any) -> Any:
        if next(calls) == 2:
            raise torch.OutOfMemoryError("Injected by the self-test.")
        return logits(hidden)

    with patch.object(network, "logits", failing):
        result = work()
    assert next(calls) > 2, "The error was never raised."
    return result
