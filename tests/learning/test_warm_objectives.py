"""SFT and DPO in the learner. `phases/test_warm_start.py` holds whole runs to TRL's."""

import math

import pytest
import torch
from rollout.rig import assert_same, flat, load, tokens

from grpoctl.core.settings import TrainSettings, WarmStartSettings
from grpoctl.learning.learner import Learner
from grpoctl.learning.losses import dpo_loss
from grpoctl.learning.objectives.dpo import Dpo
from grpoctl.learning.objectives.sft import Sft


def side(pair, length):
    return [([*tokens(9, "prompt", pair), *tokens(length, "reply", pair, length)], range(9, 9 + length))]


PAIRS = [[side(pair, 3 + pair), side(pair, 12 - pair)] for pair in range(4)]


def learner_for(kind, model, **settings):
    objective = Dpo(PAIRS, WarmStartSettings()) if kind == "dpo" else Sft([pair[:1] for pair in PAIRS])
    return Learner(load(model), objective, TrainSettings(adam_epsilon=0.01, **settings))


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize(
    ("loss_type", "expected"),
    [
        ("sigmoid", -math.log(sigmoid(2))),
        ("hinge", 0),
        ("ipo", (3 / 6 + 1 / 4 - 1) ** 2),
        ("apo_zero", sigmoid(-1.5) + sigmoid(-0.5)),
        ("apo_down", sigmoid(1.5) + sigmoid(-2)),
    ],
)
def test_each_dpo_loss_of_a_pair_that_is_well_apart(loss_type, expected):
    assert dpo_loss(torch.tensor([3.0, -1.0]), [6, 4], 0.5, loss_type).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_micro_batches_and_running_out_of_memory_change_neither_weights_nor_metrics(tiny_model, kind):
    whole, tight = learner_for(kind, tiny_model), learner_for(kind, tiny_model, micro_batch_tokens=40)
    logprobs, passes = tight.policy.network.logprobs, []

    def fails_once(*arguments):
        passes.append(torch.is_grad_enabled())
        if passes.count(True) == 2:  # When there are a gradient and metrics to forget.
            raise torch.OutOfMemoryError
        return logprobs(*arguments)

    tight.policy.network.logprobs = fails_once
    batch = [0, 1, 1, 2, 3]  # An example comes twice where an epoch ends.
    assert tight.update(batch, 0.01).metrics == pytest.approx(whole.update(batch, 0.01).metrics, rel=1e-4, abs=1e-6)
    assert passes.count(True) > 2
    assert_same(flat(tight.optimiser.state().values()), flat(whole.optimiser.state().values()))


def test_a_restored_dpo_learner_does_not_compute_its_reference_again(tiny_model):
    first, second = learner_for("dpo", tiny_model), learner_for("dpo", tiny_model)
    first.update([0, 1], 0.01)
    second.restore(first.state())
    second.policy.reference = lambda: pytest.fail("The reference was computed again.")
    assert first.update([1, 0], 0.01) == second.update([1, 0], 0.01)


def test_sft_goes_on_from_a_state_of_0_1_0_which_had_an_unused_reference(tiny_model):
    first, second = learner_for("sft", tiny_model), learner_for("sft", tiny_model)
    first.update([0, 1], 0.01)
    second.restore(first.state() | {"reference": torch.full((4, 2), torch.nan)})
    assert first.update([2, 3], 0.01) == second.update([2, 3], 0.01)
