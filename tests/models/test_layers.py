"""Prefixes shared through sliding windows, soft caps, sinks, convolutions, Mamba-2 and the gated delta rule."""

import functools
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rollout.rig import (
    assert_same,
    blanks,
    groups_of,
    load,
    local,
    loss_and_gradient,
    make_learner,
    play,
    rows_of,
    stock,
    stock_logprobs,
    take_gradient,
    talk,
    tokens,
)
from transformers import AutoModelForCausalLM

from grpoctl.models.decoding.proof import prove_step, proven_decoder
from grpoctl.models.network import Network
from grpoctl.models.prefix import attention, chunked, recurrent
from grpoctl.models.prefix.runs import SHORTEST
from grpoctl.models.prefix.tree import CUT_AT
from grpoctl.models.snapshot import snapshot
from grpoctl.rollout import engine
from grpoctl.rollout.samplers.sampler import Decoding, Request
from grpoctl.rollout.samplers.tree_sampler import TreeSampler

SLIDING = ["sliding", "gemma2", "gemma3", "gemma4", "gpt_oss", "phimoe"]  # Only its mask tells Phi's layers the window.
RECURRENT = ["hybrid", "lfm2", "granite_hybrid", "falcon_h1"]
TOLERANCE = 1e-4


def remembering(policy):
    """New recurrent layers forget within a token or two, so a lost state would hardly show."""
    with torch.no_grad():
        for name, weight in policy.trainable.items():
            if name.endswith("A_log"):
                weight.fill_(-3)
    return policy


@pytest.fixture(scope="module")
def models(tiny_models):
    """A policy whose weights all train, with its stock twin and that one's weights."""

    @functools.cache
    def made(architecture):
        policy = remembering(load(tiny_models(architecture), lora=False))
        assert policy.network.shares_prefixes
        return policy, *stock(policy)

    return made


def distinct(rows):
    return len({tuple(ids[:end]) for ids, _ in rows for end in range(1, len(ids))})


def assert_follows_stock(policy, model, weights, rows):
    before, expected = policy.network.tokens_computed, stock_logprobs(model, rows)
    with policy.training():
        ours = policy.network.logprobs(rows)
        ((ours + expected) @ torch.randn(len(ours), generator=torch.Generator().manual_seed(0))).backward()
    gradients = take_gradient(policy.trainable), take_gradient(weights)
    torch.testing.assert_close(ours, expected, atol=TOLERANCE, rtol=0)
    assert_same(*gradients, TOLERANCE)
    assert policy.network.tokens_computed - before == distinct(rows)


def grown(branches):
    """Each row copies the start of an earlier one, then goes its own way."""
    rows = [[]]
    for parent, copied, length in branches:
        rows.append([*rows[parent % len(rows)][:copied], *tokens(length + 1, len(rows))])
    return [(ids, range(1, len(ids))) for ids in rows[1:]]


# Forks after a long prompt, just after that, and far down a branch; a single token of its own; a second root.
FOREST = [(0, 0, 50), (1, 30, 70), (2, 31, 9), (2, 60, 1), (1, 30, 1), (0, 0, 4)]


@pytest.mark.parametrize("architecture", SLIDING + RECURRENT)
def test_each_prefix_is_computed_once_and_gives_the_stock_logprobs_and_gradients(models, architecture):
    assert_follows_stock(*models(architecture), grown(FOREST))


@pytest.mark.parametrize("architecture", ["gpt_oss", "hybrid", "granite_hybrid"])
def test_gradient_checkpointing_changes_nothing(tiny_models, architecture):
    policy = remembering(load(tiny_models(architecture), lora=False))
    policy.enable_gradient_checkpointing()
    assert_follows_stock(policy, *stock(policy), grown(FOREST))


LENGTHS = st.integers(1, 8) | st.integers(SHORTEST - 2, SHORTEST + 2) | st.integers(1, 70)


@pytest.mark.parametrize("architecture", ["gemma2", "hybrid"])
@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 9), LENGTHS, LENGTHS), min_size=1, max_size=6))
@example([(0, 0, CUT_AT + 3), (1, CUT_AT + 1, 2), (1, 2, CUT_AT + 9)])
def test_any_tree_gives_the_stock_logprobs_and_gradients(models, architecture, branches):
    assert_follows_stock(*models(architecture), grown(branches))


@pytest.mark.parametrize("architecture", ["gemma2", "gemma4", "gpt_oss"])
def test_a_gpus_chunks_give_the_stock_logprobs_and_gradients(models, monkeypatch, architecture):
    monkeypatch.setattr(chunked, "CHUNK", 24)
    monkeypatch.setattr(Network, "_whole", lambda network, tree: chunked.ChunkedTree(tree, network.device))
    assert_follows_stock(*models(architecture), grown(FOREST))


@pytest.mark.parametrize("kept", [None, 3, 38])
@pytest.mark.parametrize("architecture", ["gemma4", "hybrid", "granite_hybrid"])
def test_micro_batches_go_on_from_one_prompt_of_which_a_restart_may_keep_any_part(models, architecture, kept):
    def restarted(member):
        first, second = member.turns
        again = first.prompt_ids[:kept] + second.prompt_ids
        return replace(member, turns=(first, replace(second, prompt_ids=again, restart=True)))

    (group,), policy = groups_of([[0, 1, 3]], (40, 4), (3, 2)), models(architecture)[0]
    group = [restarted(member) for member in group] if kept else group
    before = policy.network.tokens_computed
    cut = loss_and_gradient(make_learner(policy, micro_batch_tokens=1), [group])[1]
    assert policy.network.tokens_computed - before < 39 + 3 * (distinct(rows_of(group[:1])) - 39 + SHORTEST)
    assert_same(cut, loss_and_gradient(make_learner(policy), [group])[1], TOLERANCE)


def converse(sampler, steps):
    """Streams come at any time, with any part of an earlier one's context. They pause, go on or leave."""
    draw, requests, paused = random.Random(0), [], []

    def submit(stream, context):
        decoding = Decoding(top_k=draw.choice([1, 2, 0]))  # Some say the same for a while.
        requests.append(Request(stream, context, draw.randint(1, 6), len(requests), decoding))
        sampler.submit(requests[-1])

    with sampler.serving():
        for number in range(steps):
            earlier = [*(one := draw.choice(requests)).context, *one.ids] if requests else tokens(40)
            context = [*earlier[: draw.choice([20, 40, len(earlier) - 1])], *tokens(draw.choice([0, 0, 1, 18]), number)]
            for _ in range(draw.randint(1, 2)):
                submit(object(), context)
            if paused and draw.random() < 0.7:
                request = paused.pop(0)
                submit(request.stream, [*request.context, *request.ids, *tokens(draw.randint(0, 9), number)])
            for request in sampler.advance():
                paused.append(request) if draw.random() < 0.5 else sampler.release(request.stream)
    return [request for request in requests if request.ids]


@pytest.mark.parametrize("architecture", SLIDING + RECURRENT)
def test_sampled_logprobs_are_the_stock_models_however_streams_come_and_go(models, architecture):
    policy, model, _ = models(architecture)
    requests = converse(TreeSampler(policy.network), 16)
    rows = [([*one.context, *one.ids], range(len(one.context), len(one.context) + len(one.ids))) for one in requests]
    with torch.no_grad():
        sampled = torch.tensor([value for one in requests for value in one.logprobs])
        torch.testing.assert_close(sampled, stock_logprobs(model, rows), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("architecture", ["gemma3", "hybrid"])
def test_sampling_computes_a_groups_prompt_and_its_earlier_turns_once(models, monkeypatch, architecture):
    monkeypatch.setattr(engine, "GATHER_SECONDS", 20)  # On a busy machine one could end before the next has begun.
    policy = models(architecture)[0]
    before = policy.network.tokens_computed
    played = play(talk(3), local(policy, stop_ids=frozenset()), blanks(["A long prompt. " * 4], 4))
    assert policy.network.tokens_computed - before == distinct(rows_of(played))


def test_a_member_that_comes_late_goes_on_from_the_prompts_state_and_few_states_are_kept(models):
    network = models("hybrid")[0].network
    sampler, before = TreeSampler(network), network.tokens_computed
    for seed in range(3):
        sampler.submit(Request(seed, tokens(50), 99, seed, Decoding()))
        for _ in range(5):
            sampler.advance()
    assert network.tokens_computed - before == 50 + 14 + 9 + 4
    states = sampler._streams[0].cache.store.states.after
    assert len(states) == 1 + 3
    sampler.submit(Request("short", tokens(50), 2, 9, Decoding()))
    for _ in range(3):
        sampler.advance()
    paused = sampler._streams["short"]
    for memory in paused.cache.store.states.after[paused.path[-1]].layers.values():
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in memory.values())


def test_the_compiled_step_proves_itself_with_a_window_a_cap_and_sinks(tiny_models, monkeypatch):
    torch.compiler.reset()
    for architecture in ("gemma2", "gpt_oss"):
        proven = prove_step(load(tiny_models(architecture), lora=False).network, "eager")
        assert proven.step.obstacle is None
        assert proven.gap < 1e-5
        monkeypatch.setattr(torch, "compile", lambda step, **_: step)  # Tracing takes seconds, so it is done once.


def test_recurrent_layers_take_the_plain_step(models, caplog):
    with caplog.at_level("INFO", "grpoctl"):
        proven_decoder(models("lfm2")[0].network)
    assert "not compiled, because the model has recurrent layers" in caplog.text


def test_a_snapshots_recurrent_layers_are_its_own(tiny_models):
    policy, rows = load(tiny_models("hybrid"), lora=False), grown(FOREST)
    older = snapshot(policy)
    with torch.no_grad():
        before = policy.network.logprobs(rows)
        remembering(policy)
        assert_same(older.network.logprobs(rows), before)
        assert not torch.allclose(policy.network.logprobs(rows), before, atol=1e-2)


def forget_the_window(monkeypatch):
    monkeypatch.setattr(
        attention, "Scoring", lambda scale, window, *others, new=attention.Scoring: new(scale, None, *others)
    )


def forget_the_state(monkeypatch):
    monkeypatch.setattr(recurrent, "Handover", lambda memory, states, new=recurrent.Handover: new({}, states))


def drop_the_states_gradient(monkeypatch):
    def handover(memory, states, new=recurrent.Handover):
        return new({name: one.detach() if "recurrent" in name else one for name, one in memory.items()}, states)

    monkeypatch.setattr(recurrent, "Handover", handover)


@pytest.mark.parametrize(
    ("architecture", "changes", "fault"),
    [
        ("gemma3", {"sliding_window": 4096}, forget_the_window),
        ("hybrid", {}, forget_the_state),
        ("hybrid", {}, drop_the_states_gradient),
    ],
)
def test_the_self_check_catches_a_fault_and_leaves_the_model_as_it_was(
    tiny_models, monkeypatch, caplog, architecture, changes, fault
):
    model, rows = AutoModelForCausalLM.from_pretrained(tiny_models(architecture, **changes)), grown(FOREST)
    config, expected = model.config.to_dict(), stock_logprobs(model, rows)
    fault(monkeypatch)
    with caplog.at_level("INFO", "grpoctl"):
        network = Network(model, torch.float32)
    assert "did not match" in caplog.text and not network.shares_prefixes
    assert model.config.to_dict() == config and not recurrent.tree_mixers(model)
    assert_same(network.logprobs(rows), expected)
