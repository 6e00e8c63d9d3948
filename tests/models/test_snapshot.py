import pytest
import torch
from rollout.rig import assert_same, groups_of, load, make_learner, rows_of, update

from grpoctl.core.errors import UsageError
from grpoctl.models.snapshot import catch_up, snapshot

GROUPS = groups_of([[0, 1, 2]])


@torch.no_grad()
def logprobs(policy):
    return policy.network.logprobs(rows_of(GROUPS[0]))


@pytest.mark.parametrize("options", [{}, {"share": False}, {"lora": False}], ids=["fused", "plain", "all weights"])
def test_a_snapshot_keeps_its_weights_whatever_the_policy_does(tiny_model, options):
    policy = load(tiny_model, **options)
    before, older = logprobs(policy), snapshot(policy)
    update(make_learner(policy, gradient_checkpointing=True), GROUPS, 0.01, 0.1)
    with policy.reference(), policy.training():
        assert_same(logprobs(older), before)
        assert not any(module.training for module in older.network.model.modules())
    assert (logprobs(policy) - before).abs().max() > 1e-2 and older.version != policy.version
    catch_up(older, policy)
    assert_same(logprobs(older), logprobs(policy))
    assert older.version == policy.version


def test_a_snapshot_holds_no_second_copy_of_the_base(tiny_model):
    policy = load(tiny_model)
    older = snapshot(policy)
    ours, theirs = (dict(one.network.model.named_parameters()) for one in (policy, older))
    assert {name for name in ours if ours[name].data_ptr() != theirs[name].data_ptr()} == policy.trainable.keys()
    assert older.network.cpu_forward.layers[0].qkv.stack is policy.network.cpu_forward.layers[0].qkv.stack


def test_a_model_whose_copy_would_run_the_original_is_refused(tiny_model):
    policy = load(tiny_model, share=False)
    forward = policy.network.model.model.forward
    policy.network.model.model.forward = lambda **inputs: forward(**inputs)
    with pytest.raises(UsageError, match=r"train\.lag=0"):
        snapshot(policy)
