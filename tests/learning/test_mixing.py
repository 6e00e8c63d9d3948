import math
from collections import Counter
from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rollout.rig import batch_of, groups_of, load, make_learner

from grpoctl.learning.apportioning import Apportionment
from grpoctl.reporting.weighting import combined

WEIGHTS = st.lists(st.sampled_from([0, 0.2, 0.35, 1, 2, 3, 7]), min_size=1, max_size=6).filter(any)


@given(WEIGHTS)
def test_every_beginning_of_the_order_has_each_share_rounded_up_or_down(weights):
    order, counts = Apportionment(dict(enumerate(weights))), Counter()
    exact = [Fraction(str(weight)) for weight in weights]
    for size in range(1, 50):
        counts[order.at(size - 1)] += 1
        for key, weight in enumerate(exact):
            assert math.floor(size * weight / sum(exact)) <= counts[key] <= math.ceil(size * weight / sum(exact))
    assert Apportionment(dict(enumerate(weights))).at(77) == order.at(77)
    assert {order.at(place) for place in range(5, 5 + order.round)} == {k for k, w in enumerate(weights) if w}


def mixed(short, long, scale=1):
    """Two groups of the source `short` and one of `long`, whose rewards are multiplied by `scale`."""
    groups = groups_of([[0, 1], [1, 0], [0, scale]])

    def of(member, name, tokens):
        turn = replace(member.turns[0], reply_ids=(5,) * tokens, logprobs=(-1.0,) * tokens)
        return replace(member, task=member.task.of_source(name), turns=(turn,))

    sizes = [("short", short), ("short", short), ("long", long)]
    return [[of(member, *size) for member in group] for group, size in zip(groups, sizes, strict=True)]


def shares_of_the_loss(batch):
    held = Counter()
    for sample, weight in batch._weights.items():
        held[sample.source] += weight * sample.tokens
    return held["short"] / held.total(), held.total()


@pytest.mark.parametrize(("loss_type", "whole"), [("dapo", 1), ("cispo", 1), ("grpo", 1), ("dr_grpo", 68 / (6 * 32))])
def test_long_replies_give_a_source_no_more_of_the_loss(tiny_model, loss_type, whole):
    learner = make_learner(load(tiny_model), max_length=32, loss_type=loss_type)
    assert shares_of_the_loss(batch_of(learner, mixed(2, 30))) == pytest.approx((2 / 3, whole))


def test_unbalanced_every_token_counts_alike_and_one_deviation_scales_all(tiny_model):
    batch = batch_of(make_learner(load(tiny_model), balance_sources=False, scale_rewards="batch"), mixed(2, 30, 100))
    assert shares_of_the_loss(batch) == pytest.approx((8 / 68, 1))
    assert batch.advantages[2, 1] == pytest.approx(100 * batch.advantages[0, 1])


@pytest.mark.parametrize("scale_rewards", ["group", "batch"])
def test_the_scale_of_a_sources_rewards_changes_no_advantage(tiny_model, scale_rewards):
    learner = make_learner(load(tiny_model), scale_rewards=scale_rewards)
    plain, scaled = (batch_of(learner, mixed(2, 2, scale)).advantages for scale in (1, 100))
    assert scaled == pytest.approx(plain, rel=1e-3)


def figures(mean, margin, success=None, parts=None):
    counts = {"episodes": 10, "tasks": 10, "scored": 9, "errors": 1, "unscored": 0, "outcomes": {"error": 1}}
    rates = dict.fromkeys(("success_rate", "success_rate_all", "success_low", "success_high"), success)
    interval = {"mean_reward": mean, "ci_low": mean - margin, "ci_high": mean + margin}
    return counts | rates | interval | {"parts": parts or {}, "mean_tokens": 4}


def test_the_whole_is_the_weighted_mean_of_the_trained_sources():
    sources = {"a": figures(0.2, 0.4, 0.5, {"p": 1, "q": 1}), "b": figures(1, 1.6, None, {"p": 5}), "c": figures(9, 9)}
    whole = combined(sources, {"a": 3, "b": 1, "c": 0})
    assert (whole["mean_reward"], whole["ci_low"], whole["ci_high"]) == pytest.approx((0.4, -0.1, 0.9))
    assert (whole["success_rate"], whole["parts"], whole["errors"], whole["scored"]) == (None, {"p": 2}, 3, 27)
    assert whole["by_source"]["c"] == sources["c"] | {"weight": 0}
