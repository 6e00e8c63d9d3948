import math
from collections import Counter

import pytest
import torch
from rollout.rig import (
    assert_same,
    blanks,
    load,
    local,
    play,
    rows_of,
    sampled_logprobs,
    stock,
    stock_logprobs,
    talk,
    tokens,
)
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from grpoctl.core.errors import RunError
from grpoctl.models.logprobs import chosen_logprobs
from grpoctl.rollout import engine
from grpoctl.rollout.samplers import row_sampler, tree_sampler
from grpoctl.rollout.samplers.picking import pick_tokens
from grpoctl.rollout.samplers.sampler import Decoding, Request

TASKS = ("Hi", "A longer question, so that the others need padding.", "Hi there")
OFTEN = frozenset(range(2, 40))  # Stop ids that end replies at many lengths.


def replies(episodes):
    return [[turn.reply_ids for turn in episode.turns] for episode in episodes]


def drain(policy, requests):
    """Sample the requests together, and give the number of tokens that were computed."""
    sampler, before = local(policy).sampler, policy.network.tokens_computed
    with sampler.serving():
        for request in requests:
            sampler.submit(request)
        while not all(request.finished for request in requests):
            sampler.advance()
    return policy.network.tokens_computed - before


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("architecture", "share"),
    [("llama", True), ("llama", False), ("qwen2", True), ("qwen3", True), ("sliding", False), ("hybrid", False)],
)
def test_sampled_logprobs_are_the_stock_models_and_the_learners(tiny_models, architecture, share, restart):
    policy = load(tiny_models(architecture), share)
    model = local(policy, 8, temperature=0.7, top_p=0.9, top_k=50, stop_ids=OFTEN)
    played = play(talk(3, restart), model, blanks(TASKS, 2))
    assert [len(episode.turns) for episode in played] == [3] * 6
    assert len({len(ids) for episode in replies(played) for ids in episode}) > 2
    with torch.no_grad():
        for expected in (
            stock_logprobs(stock(policy)[0], rows_of(played), 0.7),
            policy.network.logprobs(rows_of(played), 0.7),
        ):
            torch.testing.assert_close(sampled_logprobs(played), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "sliding", "hybrid"])
def test_greedy_replies_are_those_of_stock_generate(tiny_models, architecture):
    policy = load(tiny_models(architecture))
    model = stock(policy)[0]
    for episode in play(talk(), local(policy, 10, temperature=0), blanks(TASKS)):
        (turn,) = episode.turns
        ids = torch.tensor([turn.prompt_ids])
        output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=10, do_sample=False)
        assert list(turn.reply_ids) == output[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("decoding", [{}, {"top_p": 0.8}, {"top_k": 20, "temperature": 0.6}])
def test_tokens_depend_on_the_seed_and_not_on_the_sampler_or_the_batch(tiny_model, decoding):
    def sample(policy, wanted, **options):
        return replies(play(talk(2), local(policy, stop_ids=OFTEN, **decoding), wanted, **options))

    tree, plain, wanted = load(tiny_model), load(tiny_model, share=False), blanks(TASKS, 3)
    expected = sample(plain, wanted, max_concurrency=1)
    assert len({str(episode) for episode in expected}) == 9
    for policy in (tree, plain):
        assert sample(policy, wanted) == expected
        assert sample(policy, wanted[::-1], max_concurrency=4) == expected
        assert sample(policy, wanted[4:5]) == expected[4:5]
    assert sample(tree, wanted, seed=1) != expected


def test_more_requests_than_fit_one_tree_or_one_pass_give_the_same_tokens(tiny_model, monkeypatch):
    monkeypatch.setattr(tree_sampler, "PREFILL_TOKENS", 100)
    monkeypatch.setattr(row_sampler, "BATCH_TOKENS", 3000)
    contexts = [tokens(10)] * 70 + [tokens(5 + n, n) for n in range(12)] + [tokens(10) + tokens(300, "long")]
    outcomes = []
    for share in (True, False):
        requests = [Request(object(), context, 4, seed, Decoding()) for seed, context in enumerate(contexts)]
        drain(load(tiny_model, share), requests)
        outcomes.append([request.ids for request in requests])
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("share", [True, False])
def test_the_prompt_is_computed_once_and_finished_rows_leave(tiny_model, share):
    lengths = [1, 2, 3, 20]
    requests = [Request(object(), tokens(100), length, seed, Decoding()) for seed, length in enumerate(lengths)]
    computed = drain(load(tiny_model, share), requests)
    assert len({request.ids[0] for request in requests}) == 4
    assert computed == 100 + sum(lengths) - 4  # A reply's last token is never fed back.


@pytest.mark.parametrize("turns", [1, 4, 10])
def test_each_token_is_computed_once_however_many_turns_follow(tiny_model, monkeypatch, turns):
    monkeypatch.setattr(engine, "GATHER_SECONDS", 20)  # On a busy machine one could end before the next has begun.
    policy = load(tiny_model)
    before = policy.network.tokens_computed
    played = play(talk(turns), local(policy), blanks(["A long prompt. " * 10], 4), max_turns=turns)
    prefixes = {tuple(ids[:end]) for ids, _ in rows_of(played) for end in range(1, len(ids))}
    assert [len(episode.turns) for episode in played] == [turns] * 4
    assert policy.network.tokens_computed - before == len(prefixes)


def pick(logits, count=1, **decoding):
    requests = [Request(None, (), 1, seed, Decoding(**decoding)) for seed in range(count)]
    pick_tokens(logits[None], [0] * count, requests)
    return requests


@pytest.mark.parametrize(
    "decoding",
    [
        {},
        {"temperature": 0.6},
        {"top_p": 0.5},
        {"top_p": 0.97},
        {"top_k": 30},
        {"top_k": 30, "top_p": 0.7},
        {"min_p": 0.2, "temperature": 0.6},
        {"min_p": 0.2, "top_p": 0.5},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution_that_transformers_would_sample(decoding):
    logits = torch.randn(700, generator=torch.Generator().manual_seed(0))  # Several blocks, the last one partial.
    scores = logits[None].double() / decoding.get("temperature", 1)
    scores = TopKLogitsWarper(decoding.get("top_k", 700))(None, scores)
    scores = TopPLogitsWarper(decoding.get("top_p", 1.0))(None, scores)
    expected = 8000 * MinPLogitsWarper(decoding.get("min_p", 0.0))(None, scores).softmax(-1)[0]
    counts = Counter(request.ids[0] for request in pick(logits, 8000, **decoding))
    assert counts.keys() <= set(expected.nonzero().flatten().tolist())
    observed = torch.tensor([counts[token] for token in range(700)], dtype=torch.float64)
    rare = expected < 5
    cells = [[*values[~rare].tolist(), float(values[rare].sum())] for values in (observed, expected)]
    assert chisquare(*(cell if cells[1][-1] else cell[:-1] for cell in cells)).pvalue > 0.001


def test_the_tokens_of_one_reply_are_drawn_independently():
    requests = [Request(None, (), 2, seed, Decoding()) for seed in range(900)]
    for _ in range(2):
        pick_tokens(torch.zeros(1, 3), [0] * 900, requests)
    pairs = Counter(tuple(request.ids) for request in requests)
    assert len(pairs) == 9
    assert chisquare(list(pairs.values())).pvalue > 0.001


@pytest.mark.parametrize("truncation", [{}, {"top_k": 2}, {"top_p": 0.5}, {"min_p": 0.3}])
def test_sampler_and_learner_take_logprobs_at_the_temperature_before_any_truncation(truncation):
    logits = torch.tensor([2.0, 1.0, 0.0])
    top = next(request for request in pick(logits, 5, temperature=0.5, **truncation) if request.ids == [0])
    learnt = chosen_logprobs(lambda rows: rows, logits[None], torch.tensor([0]), 0.5, 3, True)
    assert top.logprobs[0] == pytest.approx(-0.1429, abs=5e-5)
    assert_same(learnt, torch.tensor(top.logprobs))


@pytest.mark.parametrize("decoding", [{}, {"temperature": 0}, {"top_p": 0.9}, {"top_k": 2}])
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_logits_that_are_not_finite_stop_the_run(decoding, fault):
    with pytest.raises(RunError, match="not finite"):
        pick(torch.tensor([0.0, fault, 1.0]), **decoding)
