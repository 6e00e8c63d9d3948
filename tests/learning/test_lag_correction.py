import math
from dataclasses import replace

import pytest
import torch
from rollout.rig import groups_of, load, make_learner

from grpoctl.learning.objectives.grpo import GrpoBatch, GrpoData


@pytest.mark.parametrize(("cap", "weights"), [(None, [0.5, 1.5, 2]), (3, [0.5, 1.5, 3])])
@pytest.mark.parametrize(("member", "advantage"), [(0, 0.5), (1, -0.5)])
def test_a_lagged_token_counts_by_its_ratio_to_the_sampler_up_to_a_cap(tiny_model, cap, weights, member, advantage):
    """Both episodes have 3 tokens, which were sampled at 0.2 and now have 0.1, 0.3 and 0.8. No clip drops any."""
    [group] = groups_of([[1, 0]], (4, 3))
    group = [replace(e, turns=(replace(e.turns[0], logprobs=(math.log(0.2),) * 3),)) for e in group]
    learner = make_learner(load(tiny_model), scale_rewards="none", importance_sampling_cap=cap)
    batch = GrpoBatch(learner.objective, GrpoData([group], lagged=True), learner)
    logprobs = torch.tensor([0.1, 0.3, 0.8]).log().requires_grad_()
    batch.loss(batch.samples[member], logprobs).backward()
    assert logprobs.grad.tolist() == pytest.approx([-advantage * weight / 6 for weight in weights])
    metrics = batch.metrics([])
    assert metrics["lag_gap"] == pytest.approx(math.log(2 * 1.5 * 4) / 3) and "sampler_gap" not in metrics
