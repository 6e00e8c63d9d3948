"""TRL's trainers are handed our episodes, and do the rest themselves: advantages, masks, losses and updates."""

from dataclasses import replace

import pytest
import torch
import trl
from datasets import Dataset
from rollout.rig import (
    accumulate,
    assert_same,
    batch_of,
    episode,
    flat,
    load,
    make_learner,
    stock,
    stock_logprobs,
    take_gradient,
    update,
)
from tiny import IM_END
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.trainer import grpo_trainer

from grpoctl.learning.advantages import advantages

REWARDS = [[1.0, 0.0, 0.25, 0.5], [0.3, 0.3, 0.3, 0.3], [-2.0, 3.0, 0.0, 0.1], [0.0, 0.0, 1.0, 0.0]]
LONGEST = 24
OLD_TRL = trl.__version__.startswith("1.15.")
LOSSES = ["grpo", "dapo", "dr_grpo", "cispo"]


@pytest.fixture(autouse=True)
def quiet(monkeypatch, trl_on_a_cpu):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


def make_groups(policy, temperature):
    """Episodes of one or two turns, some cut off, from a sampler whose log-probs are a little off."""
    model, noise, groups = stock(policy)[0], torch.Generator().manual_seed(0), []
    for task, rewards in enumerate(REWARDS):
        groups.append([])
        for sample, reward in enumerate(rewards):
            sizes = [(6 + task, 2 + (2 * sample + task) % 5), (4, 3)][: 1 + sample % 2]
            member = episode(reward, *sizes, task=task, sample=sample, outcome="max_tokens")
            if (task + sample) % 3:
                last = replace(member.turns[-1], reply_ids=(*member.turns[-1].reply_ids[:-1], IM_END))
                member = replace(member, turns=(*member.turns[:-1], last), outcome="finished")
            with torch.no_grad():
                exact = stock_logprobs(model, member.contexts(), temperature)
            values = iter((exact + 0.5 * torch.randn(len(exact), generator=noise)).tolist())
            turns = [replace(turn, logprobs=tuple(next(values) for _ in turn.reply_ids)) for turn in member.turns]
            groups[-1].append(replace(member, turns=tuple(turns)))
    return groups


def as_rollout(episodes):
    rollout = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []}
    for member in episodes:
        ((ids, positions),) = member.contexts()
        logprobs = dict(zip(positions, [value for turn in member.turns for value in turn.logprobs], strict=True))
        rest = range(positions[0], len(ids))
        rollout["prompt_ids"].append(ids[: rest.start])
        rollout["completion_ids"].append(ids[rest.start :])
        rollout["logprobs"].append([logprobs.get(position, 0.0) for position in rest])
        rollout["env_mask"].append([int(position in logprobs) for position in rest])
    return rollout


def trl_arguments(policy, config, folder, rewards=REWARDS, mini_batches=1, **settings):
    def score(prompts, **_):
        return [reward for group in rewards for reward in group]

    return {
        "model": stock(policy)[0],
        "processing_class": policy.base.tokenizer,
        "reward_funcs": score,
        "train_dataset": Dataset.from_dict({"prompt": list("abcd")}),
        "args": config(
            output_dir=folder,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
            num_generations=4,
            per_device_train_batch_size=16 // mini_batches,
            steps_per_generation=mini_batches,
            max_completion_length=LONGEST,
            **settings,
        ),
    }


def grpo_trainer_for(policy, groups, folder, importance_sampling_cap=None, **settings):
    if importance_sampling_cap:
        settings |= {
            "vllm_importance_sampling_mode": "token_truncate",
            "vllm_importance_sampling_clip_max": importance_sampling_cap,
        }
    rollout = as_rollout([member for group in groups for member in group])
    trainer = GRPOTrainer(**trl_arguments(policy, GRPOConfig, folder, **settings), rollout_func=lambda *_: rollout)
    if importance_sampling_cap:  # TRL corrects only for vLLM, of which the loss needs nothing but this flag.
        compute = trainer._compute_loss

        def as_if_with_vllm(model, inputs):
            trainer.use_vllm = True
            loss = compute(model, inputs)
            trainer.use_vllm = False
            return loss

        trainer._compute_loss = as_if_with_vllm
    weights = {name: p for name, p in trainer.model.base_model.model.named_parameters() if p.requires_grad}
    if "ref" in trainer.model.peft_config:  # TRL copied the adapter as its reference. Ours is the bare base.
        for name, parameter in trainer.model.named_parameters():
            if ".ref." in name:
                parameter.data.zero_()
    assert weights.keys() == policy.trainable.keys()
    return trainer, weights


@pytest.mark.parametrize(
    "settings",
    [
        *[{"loss_type": loss, "epsilon_high": 1.1 if loss == "cispo" else 0.2} for loss in LOSSES],
        {"scale_rewards": "batch"},
        {"scale_rewards": "none"},
        {"epsilon": 0.05},
        {"epsilon": 0.1, "epsilon_high": 0.4},
        {"delta": 1.3},
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.1},
        {"importance_sampling_level": "sequence", "beta": 0.3, "epsilon": 0.02, "delta": 1.03},
        {"importance_sampling_level": "sequence", "loss_type": "cispo", "epsilon_high": 1.05},
        {"importance_sampling_cap": 1.2, "beta": 0.3},
        {"beta": 0.3, "use_bias_correction_kl": True},
        {"beta": 0.3, "use_bias_correction_kl": False},
        *[{"mask_truncated_completions": True, "loss_type": loss, "beta": 0.3, "epsilon_high": 1.1} for loss in LOSSES],
        {"temperature": 0.6, "beta": 0.3},
    ],
    ids=lambda settings: ",".join(f"{name}={value}" for name, value in settings.items()),
)
def test_loss_and_gradient_are_trls_with_ratios_away_from_1(tiny_model, tmp_path, settings):
    if OLD_TRL and "importance_sampling_cap" in settings:
        pytest.skip("TRL 1.15 computes its correction while sampling, and only with vLLM")
    if OLD_TRL and settings.get("importance_sampling_level") == "sequence" and "beta" in settings:
        pytest.skip("TRL 1.15 weights the KL by the sequence's ratio, and later versions by the token's")
    policy, settings = load(tiny_model), {"num_iterations": 2, **settings}
    groups = make_groups(policy, settings.get("temperature", 1.0))
    trainer, weights = grpo_trainer_for(policy, groups, tmp_path, **settings)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": name} for name in "abcd" for _ in range(4)])

    learner = make_learner(policy, max_length=LONGEST, **{k: v for k, v in settings.items() if k != "beta"})
    batch = batch_of(learner, groups, settings.get("beta", 0.0))
    accumulate(learner, batch)  # The first pass fixes the old log-probs.
    take_gradient(policy.trainable)
    batch._per_token.clear()
    batch._first_steps.clear()  # Or the next pass, with no step between, would count as a retry.
    noise = torch.Generator().manual_seed(2)
    for name, weight in weights.items():
        weight.data += 0.02 * torch.randn(weight.shape, generator=noise)
        policy.trainable[name].data.copy_(weight)

    expected = trainer.compute_loss(trainer.model, inputs)
    expected.backward()
    assert accumulate(learner, batch) == pytest.approx(expected.item(), abs=1e-6, rel=1e-5)
    assert_same(take_gradient(policy.trainable), take_gradient(weights))
    measured = {name: torch.cat([*values.values()]).float().mean() for name, values in batch._per_token.items()}
    assert 0.03 < measured["clipped"] < 0.9  # Else the clips were not tested.
    if settings.get("beta"):
        assert measured["kl"] == pytest.approx(trainer._metrics["train"]["kl"][0], rel=1e-4)


@pytest.mark.parametrize(
    ("loss_type", "num_iterations", "mini_batches"), [("dapo", 3, 1), *[(loss, 2, 2) for loss in LOSSES]]
)
def test_several_updates_on_mini_batches_follow_trls_training_loop(
    tiny_model, tmp_path, monkeypatch, loss_type, num_iterations, mini_batches
):
    policy = load(tiny_model)
    groups, start = make_groups(policy, 1.0), flat(policy.trainable.values())
    shared = {
        "loss_type": loss_type,
        "num_iterations": num_iterations,
        "mini_batches": mini_batches,
        "epsilon": 0.05,
        "epsilon_high": 1.02 if loss_type == "cispo" else 0.07,
        "weight_decay": 0.1,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-3,  # With a tiny one, Adam turns the rounding in a near-zero gradient into a full step.
        "max_grad_norm": 0.3,
    }
    # TRL splits episodes into mini-batches at random. Have it split them as we do.
    order = torch.arange(16).view(-1, mini_batches, 4).transpose(0, 1).flatten()

    def in_our_order(batch):
        return {key: value[order] if value is not None and value.ndim else value for key, value in batch.items()}

    monkeypatch.setattr(grpo_trainer, "shuffle_sequence_dict", in_our_order)
    schedule = {"max_steps": num_iterations * mini_batches, "learning_rate": 3e-3, "lr_scheduler_type": "constant"}
    trainer, weights = grpo_trainer_for(policy, groups, tmp_path, beta=0.1, **shared, **schedule)
    theirs, ours = [], []

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            theirs.append(flat(weight.grad for weight in weights.values()))

    trainer.add_callback(Record())
    expected = trainer.train().training_loss

    learner = make_learner(policy, max_length=LONGEST, **shared)
    trained = policy.trainable.values()
    learner.optimiser._adamw.register_step_pre_hook(lambda *_: ours.append(flat(weight.grad for weight in trained)))
    metrics = update(learner, groups, 3e-3, 0.1)
    assert metrics["loss"] == pytest.approx(expected, abs=1e-6, rel=1e-5)
    assert metrics["updates"] == len(theirs) == num_iterations * mini_batches
    assert metrics["clipped"] > 0.03
    for gradients in zip(ours, theirs, strict=True):
        assert_same(*gradients)
    assert_same(flat(policy.trainable.values()) - start, flat(weights.values()) - start)


def test_leave_one_out_advantages_are_those_of_rloo_trainer(tiny_model, tmp_path):
    rewards = [*REWARDS[:3], [1.0, None, 0.0, 1.0]]
    trainer = RLOOTrainer(**trl_arguments(load(tiny_model), RLOOConfig, tmp_path, rewards, beta=0.0))
    trainer.model.train()
    theirs = trainer._generate_and_score_completions([{"prompt": name} for name in "abcd" for _ in range(4)])
    scored = [[reward for reward in group if reward is not None] for group in rewards]
    ours = [value for group in advantages(scored, "leave_one_out", "none") for value in group]
    assert [*ours[:13], 0.0, *ours[13:]] == pytest.approx(theirs["advantages"].tolist(), abs=1e-6)
