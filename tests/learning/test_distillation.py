"""The distillation term and its scores, against TRL's loss and stock PEFT."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from rollout.rig import accumulate, assert_same, groups_of, load, make_learner, rows_of, stock_logprobs, take_gradient
from transformers import AutoModelForCausalLM
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from grpoctl.core.episode import Episode, Turn
from grpoctl.core.settings import ModelSettings, TrainSettings
from grpoctl.core.task import Task
from grpoctl.learning.objectives.grpo import GrpoBatch, GrpoData
from grpoctl.learning.scoring import score, score_locally
from grpoctl.models.policy import Policy
from grpoctl.models.sharing import bare_copy, leaves_base_alone

CPU = ModelSettings(device="cpu", dtype="fp32")
REWARDS = [[1, 0, 0.5], [2, 2, 2], [None, 1, None]]


def scores_of(network, groups, temperature=1.0, budget=None):
    return score(partial(score_locally, network, temperature, TrainSettings(micro_batch_tokens=budget)), groups)


def gradient(learner, data):
    return accumulate(learner, GrpoBatch(learner.objective, data, learner)), take_gradient(learner.policy.trainable)


@pytest.fixture
def other(tiny_models):
    """Another architecture, of another width."""
    return load(tiny_models("qwen3", hidden_size=32)).network


@pytest.mark.parametrize(("temperature", "off_policy"), [(1.0, False), (0.7, False), (1.0, True)])
def test_the_expected_loss_and_gradient_are_those_of_trls_full_reverse_kl(tiny_models, temperature, off_policy):
    """Every token of the vocabulary is the reply in turn, and counts by its chance of being sampled."""
    policy, source = load(tiny_models()), load(tiny_models("qwen3", hidden_size=32)).network
    prompt, learner = (5, 9, 7, 3), make_learner(policy, temperature, loss_type="dr_grpo", max_length=1)
    ours, theirs = (network.uncached([prompt])[0][None, -1:] for network in (policy.network, source))
    heads = [network.model.lm_head.weight for network in (policy.network, source)]
    wanted, *_ = _chunked_divergence_loss(ours, theirs.detach(), *heads, torch.ones(1, 1), 1.0, temperature=temperature)
    sampler = (policy.network.logits(ours[0])[0].detach() / (3 if off_policy else temperature)).log_softmax(-1)
    wanted.backward()
    wanted_gradient = take_gradient(policy.trainable)

    turns = [Turn(prompt, (token,), (logprob,), True) for token, logprob in enumerate(sampler.tolist())]
    groups = [[Episode(Task("t"), sample=index, turns=(turn,)) for index, turn in enumerate(turns)]]
    data = GrpoData(groups, off_policy=off_policy, distill=1.0, scores=scores_of(source, groups, temperature))
    batch = GrpoBatch(learner.objective, data, learner)
    mean = learner.backward(
        batch.samples, lambda s, logprobs: batch.loss(s, logprobs) * len(turns) * s.sampled[0].exp()
    )
    assert mean == pytest.approx(wanted.item(), rel=1e-4) and mean > 0.1
    assert_same(take_gradient(policy.trainable), wanted_gradient)


def test_the_weight_mixes_the_two_gradients_and_only_distillation_reaches_ties(tiny_model, other):
    learner, groups = make_learner(load(tiny_model)), groups_of(REWARDS[:2])
    scores = scores_of(other, groups)
    (_, reward), (_, alone) = (
        gradient(learner, GrpoData(groups)),
        gradient(learner, GrpoData(groups, 0, distill=1, scores=scores)),
    )
    assert_same(gradient(learner, GrpoData(groups, distill=0.25, scores=scores))[1], 0.75 * reward + 0.25 * alone)
    tied = learner.update(GrpoData(groups[1:], distill=0.25, scores=scores), 1e-3).metrics
    assert tied["updates"] == 1 and tied["grad_norm"] > 0 and tied["distill/kl"] == pytest.approx(4 * tied["loss"])


def test_an_unscored_episode_is_distilled_and_an_error_or_a_teachers_is_not(tiny_model, other):
    groups = groups_of(REWARDS)
    groups[0][0], groups[2][0] = replace(groups[0][0], teacher=True), replace(groups[2][0], outcome="error")
    scores = scores_of(other, groups)
    assert sorted(scores) == [(0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (2, 1), (2, 2)]
    update = make_learner(load(tiny_model)).update(GrpoData(groups, distill=0.5, scores=scores), 1e-3)
    assert update.metrics["groups_dropped"] == 0 and {group for group, _ in update.advantages} == {0, 1}


def test_the_gradient_is_the_same_for_any_micro_batch_size_and_either_path(tiny_models):
    groups, results = groups_of(REWARDS), []
    groups[1] = groups_of(REWARDS, (9, 4), (3, 2), restart=True)[1]
    for share in (False, True):
        policy, source = load(tiny_models(), share), load(tiny_models("qwen3", hidden_size=32), share).network
        for budget in (10_000, 1, 20):
            data = GrpoData(groups, distill=0.5, scores=scores_of(source, groups, budget=budget))
            results.append(gradient(make_learner(policy, micro_batch_tokens=budget), data))
    for loss, found in results[1:]:
        assert loss == pytest.approx(results[0][0], abs=1e-5)
        assert_same(found, results[0][1])


@pytest.mark.parametrize("budget", [10_000, 45])
def test_a_groups_prompt_is_scored_once(other, budget):
    before = other.tokens_computed
    scores_of(other, groups_of([[0] * 8], (40, 4)), budget=budget)
    assert other.tokens_computed - before <= 40 + 8 * 4


def saved_adapter(model, folder, **config):
    torch.manual_seed(1)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), LoraConfig(**config))
    with torch.no_grad():
        for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
            weight.add_(torch.randn_like(weight), alpha=0.1)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("architecture", ["llama", "hybrid"])
@pytest.mark.parametrize(
    "config", [{"r": 3, "target_modules": "all-linear"}, {"target_modules": ["q_proj"], "use_dora": True}]
)
def test_an_adapter_on_the_policys_base_shares_its_weights_and_nothing_else(
    tiny_models, tmp_path, architecture, config
):
    policy, groups = load(tiny_models(architecture)), groups_of(REWARDS)
    rows, stock = rows_of(e for group in groups for e in group), saved_adapter(policy.base.name, tmp_path, **config)
    before = policy.network.logprobs(rows).detach()
    source = Policy(policy.base, CPU, tmp_path, loaded=bare_copy(policy)).network
    assert leaves_base_alone(tmp_path) and torch.equal(policy.network.logprobs(rows), before)
    held = {weight.data_ptr() for weight in policy.network.model.parameters()}
    assert all(("lora_" in name) != (weight.data_ptr() in held) for name, weight in source.model.named_parameters())
    assert source.shares_prefixes == policy.network.shares_prefixes
    if (fast := policy.network.cpu_forward) and "use_dora" not in config:
        assert source.cpu_forward.layers[0].qkv.stack is fast.layers[0].qkv.stack

    make_learner(policy).update(GrpoData(groups), 0.1)
    with policy.reference():  # As the update may be, on its own thread.
        scores = [value for values in scores_of(source, groups).values() for value in values]
    torch.testing.assert_close(torch.tensor(scores), stock_logprobs(stock, rows).detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("config", [{"bias": "all"}, {"init_lora_weights": "olora"}, {"target_modules": ["lm_head"]}])
def test_an_adapter_that_would_overwrite_the_base_does_not_share_it(tiny_models, tmp_path, config):
    saved_adapter(tiny_models("qwen2"), tmp_path, **{"target_modules": ["q_proj"]} | config)
    assert not leaves_base_alone(tmp_path)
