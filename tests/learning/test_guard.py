"""`train.guard`, against unguarded learners and stock forward passes."""

import pytest
import torch
from meta_device import on_meta, watching
from rollout.rig import assert_same, flat, groups_of, load, make_learner, stock, stock_logprobs, update
from safetensors.torch import load as from_bytes
from safetensors.torch import save as to_bytes

from grpoctl.core.settings import LoraSettings, ModelSettings
from grpoctl.learning.guard import GROW_AFTER, MOST_FALL
from grpoctl.models.base import describe_base
from grpoctl.models.policy import Policy

GROUPS = groups_of([[1, 0, 0.5, 0], [0, 0, 0, 3], [2, 1, 1, 0]], (9, 12))
BEST = GROUPS[1][3]
TIED = groups_of([[1, 1], [0, 0]])
GENTLE, RUINOUS = 1e-4, 0.3


def weights(learner):
    return flat(learner.policy.trainable.values())


def logprobs_of_the_best(policy):
    with torch.no_grad():
        return stock_logprobs(stock(policy)[0], BEST.contexts())


def test_a_healthy_update_is_left_whole(tiny_model):
    guarded, plain = (make_learner(load(tiny_model), guard=guard) for guard in (True, False))
    for _ in range(3):
        assert update(guarded, GROUPS, GENTLE, 0.1) == update(plain, GROUPS, GENTLE, 0.1) | {"step_scale": 1}
    assert torch.equal(weights(guarded), weights(plain))


@pytest.mark.parametrize(("lora", "beta1"), [(True, 0.9), (False, 0.9), (True, 0)])
def test_an_update_that_overshoots_becomes_that_of_a_lower_rate(tiny_model, lora, beta1):
    learners = guarded, lowered, whole = [
        make_learner(load(tiny_model, lora=lora), guard=guard, weight_decay=0.1, adam_beta1=beta1)
        for guard in (True, False, False)
    ]
    for learner in learners:
        update(learner, GROUPS, GENTLE, 0)
    start, before, version = weights(guarded), logprobs_of_the_best(guarded.policy), guarded.policy.version
    scale = update(guarded, GROUPS, RUINOUS, 0)["step_scale"]
    update(lowered, GROUPS, RUINOUS * scale, 0)
    update(whole, GROUPS, RUINOUS, 0)
    assert_same(weights(guarded) - start, weights(lowered) - start, 1e-4)
    falls = [(before - logprobs_of_the_best(learner.policy)).relu() @ before.softmax(0) for learner in (guarded, whole)]
    assert falls[0] <= MOST_FALL < falls[1]
    assert guarded.policy.version > version


def test_micro_batches_and_the_path_change_neither_the_scale_nor_the_weights(tiny_model):
    results = []
    for share, tokens in [(True, 10_000), (True, 1), (False, 40)]:
        several = {"mini_batches": 2, "num_iterations": 2, "adam_epsilon": 1e-3}
        learner = make_learner(load(tiny_model, share), guard=True, micro_batch_tokens=tokens, **several)
        results.append(([update(learner, GROUPS, RUINOUS, 0.1)["step_scale"] for _ in range(2)], weights(learner)))
    for scales, ours in results[1:]:
        assert scales == results[0][0] and max(scales) < 1
        assert_same(ours, results[0][1], 1e-4)


def test_the_scale_is_carried_on_and_grows_back_also_across_a_resume(tiny_model):
    unbroken, state, scales = make_learner(load(tiny_model), guard=True), None, []
    for rate in [RUINOUS] + [GENTLE] * (2 * GROW_AFTER + 1):
        resumed = make_learner(load(tiny_model), guard=True)
        if state:
            resumed.restore(from_bytes(state))
        metrics = update(unbroken, GROUPS, rate, 0)
        assert update(resumed, GROUPS, rate, 0) == metrics
        state = to_bytes({name: tensor.contiguous() for name, tensor in resumed.state().items()})
        scales.append(metrics["step_scale"])
    assert torch.equal(weights(resumed), weights(unbroken))
    assert [scale / scales[0] for scale in scales] == [1] * (1 + GROW_AFTER) + [2] * GROW_AFTER + [4]


def test_dropouts_noise_is_not_taken_for_a_fall(tiny_model):
    settings = ModelSettings(name=tiny_model, device="cpu", dtype="fp32")
    policy = Policy(describe_base(settings), settings, None, LoraSettings(r=4, dropout=0.5))
    policy.assign({name: 0.1 * torch.randn_like(weight) for name, weight in policy.trainable.items()})
    assert update(make_learner(policy, guard=True), GROUPS, 1e-6, 0)["step_scale"] == 1


def test_only_a_step_with_a_gradient_moves_the_weights(tiny_model):
    guarded, plain = (make_learner(load(tiny_model), guard=on, mask_truncated_completions=True) for on in (True, False))
    for learner in (guarded, plain):
        update(learner, GROUPS, GENTLE, 0)
    start, state = weights(guarded), flat(guarded.state().values())
    assert [update(learner, TIED, GENTLE, 0)["updates"] for learner in (guarded, plain)] == [0, 1]
    assert torch.equal(flat(guarded.state().values()), state) and not torch.equal(weights(plain), start)
    assert update(guarded, TIED, GENTLE, 0.1)["updates"] == 1 and not torch.equal(weights(guarded), start)


@pytest.mark.parametrize(("groups", "prompt"), [(12, 9), (1, 200)], ids=["many groups", "one long prompt"])
def test_checks_add_a_small_share_to_the_tokens_of_the_updates(tiny_model, groups, prompt):
    computed = []
    for guard in (True, False):
        learner = make_learner(policy := load(tiny_model), guard=guard)
        policy.network.tokens_computed = 0
        for _ in range(4):
            update(learner, groups_of([range(4)] * groups, (prompt, 5)), GENTLE, 0)
        computed.append(policy.network.tokens_computed)
    assert 1.1 < computed[0] / computed[1] <= 1.25


def test_a_check_waits_for_the_device_once(tiny_model):
    counts = []
    for guard in (True, False):
        learner = make_learner(on_meta(tiny_model), guard=guard, micro_batch_tokens=1)
        with watching() as waits:
            update(learner, GROUPS, GENTLE, 0)
        counts.append(waits)
    assert (counts[0] - counts[1]).total() == 1
    with watching() as waits:
        learner.optimiser.redo(0.0)
    assert not waits


@pytest.mark.parametrize("lag", [0, 1])
def test_a_run_is_guarded_unasked_says_so_and_resumes_exactly(cli, home, letters, lag):
    options = [*letters, "--learning-rate", RUINOUS, "--holdout", 0, "--set", f"train.lag={lag}"]
    options += ["--num-generations", 4, "--groups-per-step", 2]
    assert "step scale 0." in cli("train", *options, "--steps", 6).output
    cli("train", *options, "--steps", 2)
    cli("resume", "run2", "--steps", 6)
    runs = ("run1", "run2")
    assert len({str(cli.json("show", run)["metrics"]["step_scale"]) for run in runs}) == 1
    ends = [(home / f"runs/{run}/checkpoints/step-6/adapter_model.safetensors").read_bytes() for run in runs]
    torch.testing.assert_close(*map(from_bytes, ends), atol=1e-5, rtol=0)
