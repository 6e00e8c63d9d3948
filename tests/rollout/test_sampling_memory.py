import numpy as np
import pytest
import torch
from rollout.rig import blanks, load, local, play, sampled_logprobs, talk, tokens

from grpoctl.core.errors import RunError
from grpoctl.models.decoding.compiled import CompiledDecoder, CompiledStep
from grpoctl.models.decoding.step import step
from grpoctl.models.prefix.stores import NodeStore
from grpoctl.rollout.samplers.row_sampler import RowSampler
from grpoctl.rollout.samplers.sampler import Decoding, Request
from grpoctl.rollout.samplers.tree_sampler import TreeSampler


def pooled(network):
    uncompiled = CompiledStep(network.device, "eager")
    uncompiled._compiled = step
    return TreeSampler(network, CompiledDecoder(network, uncompiled))


SAMPLERS = {"trees": TreeSampler, "rows": RowSampler, "pool": pooled}


def fail_in_last_layer(monkeypatch, network, when):
    """Run out of memory in mid-pass, with some layers' keys already written. `when` gets the number of tokens."""
    failures, network.cpu_forward = [], None
    layer = network.model.model.layers[-1]

    def forward(hidden, *arguments, forward=layer.forward, **options):
        if when(hidden.shape[0] * hidden.shape[1]):
            failures.append(1)
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(hidden, *arguments, **options)

    monkeypatch.setattr(layer, "forward", forward)
    return failures


@pytest.mark.parametrize("kind", SAMPLERS)
def test_running_out_of_memory_changes_no_reply(tiny_model, monkeypatch, kind):
    policy, wanted = load(tiny_model, share=kind != "rows"), blanks(["Hi", "A longer question."], 4)
    model = local(policy, 8)
    expected = play(talk(3), model, wanted)
    model = type(model)(model.chat, SAMPLERS[kind](policy.network), model.decoding, model.max_new_tokens)
    passes = iter(range(10**6))
    failures = fail_in_last_layer(monkeypatch, policy.network, lambda count: next(passes) % 7 == 0 or count > 250)
    played = play(talk(3), model, wanted)
    assert len(failures) > 3
    assert [[t.reply_ids for t in e.turns] for e in played] == [[t.reply_ids for t in e.turns] for e in expected]
    np.testing.assert_allclose(sampled_logprobs(played), sampled_logprobs(expected), atol=5e-5)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_sampling_fails_only_on_a_context_that_does_not_fit_alone(tiny_model, monkeypatch, kind):
    network = load(tiny_model, share=kind != "rows").network
    sampler = SAMPLERS[kind](network)
    fail_in_last_layer(monkeypatch, network, lambda count: count > 100)
    requests = [Request(object(), tokens(length, n), 3, n, Decoding()) for n, length in enumerate([90, 90, 90, 101])]
    for request in requests:
        sampler.submit(request)
    with pytest.raises(RunError, match="out of memory on a single context of 101 tokens"):
        [sampler.advance() for _ in range(100)]
    assert [request.finished for request in requests] == [True, True, True, False]


def test_a_cache_on_a_device_reserves_little_more_than_it_holds():
    store = NodeStore()
    for start in range(0, 20_000, 1000):
        kept = store.append("key", start, torch.empty(1000, 8, device="meta"))
        assert start + 1000 <= len(kept) < 1.3 * (start + 1000)
