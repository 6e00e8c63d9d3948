"""The local samplers: the log-probs of what they sample, against one uncached pass."""

from collections.abc import Sequence

import torch

from ....models.decoding.compiled import CompiledDecoder
from ....models.decoding.proof import prove_step
from ....models.network import Network
from ....models.probing import perturbed
from ....rollout.samplers.sampler import Decoding, Request, Sampler
from ....rollout.samplers.tree_sampler import TreeSampler
from ....session.settings.sampling import local_sampler
from .checks import Case, Dropped, Outcome
from .gaps import judged, logprob_gap
from .random_models import load_policy, on_a_model, random_ids
from .update import with_trees

REPLY = 12


@on_a_model
def plain_step(case: Case, trees: bool) -> Outcome:
    policy = with_trees(case) if trees else load_policy(case, trees=False)
    return judged(case, _two_turns(case, local_sampler(policy), policy.network))


@on_a_model
def compiled_step(case: Case) -> Outcome:
    network, cuda = with_trees(case).network, case.device == "cuda"
    step = prove_step(network, "inductor" if cuda else "aot_eager").step
    gaps = {} if step.obstacle else _two_turns(case, TreeSampler(network, CompiledDecoder(network, step)), network)
    if step.obstacle:
        raise Dropped("The compiled step")
    return judged(case, gaps, "" if cuda else "traced only, as kernels are compiled by default only for CUDA")


def finish(sampler: Sampler, requests: Sequence[Request], release: bool = True) -> None:
    """Sample all the replies. `release` frees each one's cache as it ends."""
    for request in requests:
        sampler.submit(request)
    while not all(request.finished for request in requests):
        for request in sampler.advance():
            if release:
                sampler.release(request.stream)


@torch.no_grad()
def sampler_gaps(network: Network, requests: Sequence[Request]) -> dict[str, float]:
    plain = []
    for request in requests:
        [hidden] = network.uncached([[*request.context, *request.ids[:-1]]])
        logprobs = network.logits(hidden[-len(request.ids) :]).log_softmax(-1)
        plain.append(logprobs.gather(1, network.tensor(request.ids)[:, None])[:, 0])
    return {"logprob_gap": logprob_gap([torch.tensor(request.logprobs) for request in requests], plain)}


def _two_turns(case: Case, sampler: Sampler, network: Network) -> dict[str, float]:
    """Two groups reply, see an observation and reply again. The short prompt is the one on which a wrong key shows."""
    prompts = [random_ids(case, length, seed=length) for length in (5, case.tokens(248))]
    first = [Request(n, prompts[n % 2], REPLY + n // 2, n, Decoding()) for n in range(6)]
    with perturbed(network.model):
        with sampler.serving():
            finish(sampler, first, release=False)
            contexts = [[*request.context, *request.ids, *random_ids(case, 9, request.seed)] for request in first]
            second = [Request(n, ids, REPLY, 10 + n, Decoding(top_p=0.9)) for n, ids in enumerate(contexts)]
            finish(sampler, second)
        return sampler_gaps(network, first + second)
