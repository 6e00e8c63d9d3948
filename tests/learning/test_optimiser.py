import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rollout.rig import assert_same, flat, groups_of, load, make_learner, stock, update
from transformers import get_scheduler

from grpoctl.core.settings import GrpoSettings, TrainSettings
from grpoctl.learning import schedules
from grpoctl.learning.optimiser import Optimiser

GROUPS = groups_of([[1, 0, 0.5], [0, 2, 1]])


@pytest.mark.parametrize("max_grad_norm", [0, 0.5, 1000])
def test_steps_are_those_of_torchs_adamw_and_clipping_with_no_decay_on_norms_and_biases(tiny_models, max_grad_norm):
    policy = load(tiny_models("qwen2"), lora=False)
    weights, start = stock(policy)[1], flat(policy.trainable.values())
    settings = {"adam_beta1": 0.7, "adam_beta2": 0.8, "adam_epsilon": 1e-3, "weight_decay": 0.3}
    ours = Optimiser(policy, TrainSettings(**settings, max_grad_norm=max_grad_norm))
    spared = {name for name in weights if "norm" in name or "bias" in name}
    groups = [
        {"params": [weights[name] for name in spared], "weight_decay": 0},
        {"params": [weights[name] for name in weights.keys() - spared], "weight_decay": 0.3},
    ]
    theirs, noise = torch.optim.AdamW(groups, betas=(0.7, 0.8), eps=1e-3), torch.Generator().manual_seed(0)
    for rate, size in [(0.1, 1e-2), (0.03, 1e-4), (0.05, 1e-1)]:
        for name, weight in weights.items():
            weight.grad = size * torch.randn(weight.shape, generator=noise)
            policy.trainable[name].grad = weight.grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), max_grad_norm or torch.inf)
        for group in theirs.param_groups:
            group["lr"] = rate
        theirs.step()
        assert ours.step(rate) == pytest.approx(float(norm))
    assert_same(flat(policy.trainable.values()) - start, flat(weights.values()) - start)


def test_a_restored_optimiser_goes_on_exactly_as_the_first(tiny_model):
    first, second = make_learner(load(tiny_model)), make_learner(load(tiny_model))
    update(first, GROUPS, 1e-2, 0)
    second.restore(first.state())
    assert update(first, GROUPS, 1e-2, 0.1) == update(second, GROUPS, 1e-2, 0.1)
    assert torch.equal(flat(first.optimiser.state().values()), flat(second.optimiser.state().values()))


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_half_precision_gives_nearly_the_gradient_of_fp32(tiny_model, dtype, lora):
    half, full = (make_learner(load(tiny_model, lora=lora, dtype=name)) for name in (dtype, "fp32"))
    assert update(half, GROUPS, 1e-3, 0)["grad_norm"] == pytest.approx(update(full, GROUPS, 1e-3, 0)["grad_norm"], 0.03)
    moments = [flat(v for k, v in each.optimiser.state().items() if k.endswith("/exp_avg")) for each in (half, full)]
    assert_same(*moments, tolerance=0.1)


def test_in_fp16_the_loss_scale_halves_until_the_gradient_fits(tiny_model):
    learner = make_learner(load(tiny_model, dtype="fp16"), scale_rewards="none")
    with pytest.warns(UserWarning, match="not finite"):
        applied = [update(learner, groups_of([[0, 2000]]), 1e-6, 0)["updates"] for _ in range(12)]
    assert (applied[0], applied[-1]) == (0, 1)
    assert learner.optimiser.state()["loss_scale"] == 2**12 / 2 ** applied.count(0)


def test_the_loss_scale_grows_back_no_further_than_it_began_and_a_resume_keeps_its_count(tiny_model):
    policy = load(tiny_model, dtype="fp16")
    optimiser, weight, scales = Optimiser(policy, TrainSettings()), next(iter(policy.trainable.values())), []
    for step in range(160):
        weight.grad = torch.full_like(weight, torch.inf if step < 2 else 1.0)
        optimiser.step(1e-6)
        scales.append(float((state := optimiser.state())["loss_scale"]))
        if step == 30:
            optimiser = Optimiser(policy, TrainSettings())
            optimiser.restore(state)
    assert scales == [2048] + [1024] * 50 + [2048] * 50 + [4096] * 59


def stock_rates(curve, warmup, steps):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = get_scheduler("constant_with_warmup" if curve == "constant" else curve, optimiser, warmup, steps)
    return [0.5 * scheduler.lr_lambdas[0](done) for done in range(steps)]


@pytest.mark.parametrize("curve", ["constant", "linear", "cosine"])
@pytest.mark.parametrize(("ratio", "steps", "warmup"), [(0, 10, 0), (0.1, 25, 3), (0.5, 2, 1), (0.9, 1, 1), (0, 1, 0)])
def test_rates_are_those_of_transformers_but_the_warm_up_starts_above_0(curve, ratio, steps, warmup):
    settings = TrainSettings(learning_rate=0.5, lr_scheduler_type=curve, warmup_ratio=ratio)
    rates = [schedules.learning_rate(settings, step, steps) for step in range(1, steps + 1)]
    assert rates[warmup:] == pytest.approx(stock_rates(curve, warmup, steps)[warmup:])
    assert rates[:warmup] == pytest.approx(stock_rates(curve, warmup + 1, steps + 1)[1 : warmup + 1])
    assert min(rates) > 0


def test_beta_moves_linearly_to_its_final_value():
    decaying = GrpoSettings(beta=0.04, beta_final=0.01)
    assert [schedules.beta(decaying, step, 4) for step in (1, 2, 3, 4)] == pytest.approx([0.04, 0.03, 0.02, 0.01])
    assert schedules.beta(decaying, 1, 1) == schedules.beta(GrpoSettings(beta=0.04), 4, 4) == 0.04


@given(st.integers(12, 40), st.integers(0, 100))
def test_each_epoch_has_every_task_once_in_a_new_order(tasks, seed):
    order = [schedules.task_index(position, tasks, seed) for position in range(2 * tasks)]
    assert sorted(order[:tasks]) == sorted(order[tasks:]) == list(range(tasks))
    assert order[:tasks] != order[tasks:]
