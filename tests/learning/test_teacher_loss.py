from dataclasses import replace

import pytest
import torch
from rollout.rig import batch_of, load, make_learner, take_gradient

from grpoctl import Task
from grpoctl.core.episode import Episode, Turn


def member(reward, reply, teacher=False):
    turn = Turn((5, 6, 7), reply, () if teacher else (-1.0,) * len(reply), True)
    return Episode(Task("t"), turns=(turn,), reward=reward, teacher=teacher, graded=True)


def gradient(policy, group, beta=0.0):
    learner = make_learner(policy, scale_rewards="none")
    batch = batch_of(learner, [group], beta)
    learner.backward([sample for sample in batch.samples if sample.teacher], batch.loss)
    return take_gradient(policy.trainable)


@pytest.mark.parametrize("beta", [0, 0.5])
def test_a_teachers_tokens_are_imitated_by_their_advantage_without_kl(tiny_model, beta):
    policy = load(tiny_model)
    ours = gradient(policy, [member(0, (8, 9, 10)), member(1, (11, 12), teacher=True)], beta)
    (-0.5 * policy.network.logprobs([((5, 6, 7, 11, 12), (3, 4))]).sum() / 5).backward()
    torch.testing.assert_close(ours, take_gradient(policy.trainable))
    assert ours.norm() > 1e-3


def test_a_teacher_below_its_group_is_not_unlearnt(tiny_model):
    learner = make_learner(load(tiny_model))
    group = [member(1, (8, 9)), replace(member(0, (11, 12), teacher=True), sample=1)]
    batch = batch_of(learner, [group], 0.1)
    assert [sample.teacher for sample in batch.needed(batch.samples)] == [False]
