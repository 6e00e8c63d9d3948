"""The recipe, trained on real containers."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
from grpoctl.envs.r2e import R2e
from sandbox_fixtures import working_settings
from torch.optim.optimizer import register_optimizer_step_pre_hook

from grpoctl import Message
from grpoctl.learning import losses
from grpoctl.learning.learner import Learner
from grpoctl.learning.objectives.grpo import Grpo


@pytest.fixture
def terse_model(tiny_model, tmp_path):
    """Most tokens end its turn, so that replies differ in length and are not cut off."""
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(2, 180))}))
    return folder


@pytest.fixture
def interpreted(monkeypatch):
    """A random model makes no calls, so its episodes are read in turn as a fix, a surrender and an endless dither."""
    step, plays = R2e.step, itertools.cycle(["fix", "surrender", "dither"])

    def interpret(env, reply):
        env.play = getattr(env, "play", None) or next(plays)
        text = {"fix": env.expert(), "surrender": "<function=finish></function>", "dither": reply.content}[env.play]
        return step(env, Message("assistant", text))

    monkeypatch.setattr(R2e, "step", interpret)


def test_the_recipe_trains_and_each_of_its_settings_acts(cli, home, row, terse_model, interpreted, monkeypatch):
    groups, first_losses, updates, objectives = [], [], [], []
    plan, backward = Grpo.plan, Learner.backward

    def watch_plan(self, data, learner):
        objectives.append(self)
        groups.extend(data.groups)
        return plan(self, data, learner)

    def watch_loss(self, *arguments):
        first_losses.append(backward(self, *arguments))
        return first_losses[-1]

    def watch_update(adamw, *_):
        group = adamw.param_groups[0]
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in group["params"]])
        updates.append((group["lr"], *group["betas"], group["weight_decay"], float(norm)))

    monkeypatch.setattr(Grpo, "plan", watch_plan)
    monkeypatch.setattr(Learner, "backward", watch_loss)
    Path("rows.jsonl").write_text(json.dumps(row))
    podman = working_settings("podman")
    sandbox = f"[sandbox]\nkind = 'podman'\nruntime = '{podman.runtime}'\narguments = {podman.arguments}"
    Path("grpoctl.toml").write_text(sandbox)
    sizes = ["--steps", 3, "--groups-per-step", 1, "--num-generations", 3, "--max-turns", 2, "--max-new-tokens", 8]
    with register_optimizer_step_pre_hook(watch_update):
        cli("train", "--recipe", "deepswe", "--model", terse_model, "--data", "rows.jsonl", "--holdout", 0, *sizes)

    played = {(episode.reward, episode.outcome): episode.reply_tokens for episode in groups[0]}
    assert played.keys() == {(1, "finished"), (0, "finished"), (0, "max_turns")}
    # Leave-one-out advantages of 1 and -1/2, unscaled; no loss from the third; divided by 3 episodes of 2 x 8 tokens.
    assert first_losses[0] == pytest.approx(-(played[1, "finished"] - played[0, "finished"] / 2) / 48, abs=1e-6)
    # Two updates a step, on a cosine over three steps, with every gradient clipped.
    rates = [1e-6, 1e-6, 0.75e-6, 0.75e-6, 0.25e-6, 0.25e-6]
    assert updates == [pytest.approx((rate, 0.9, 0.99, 0.1, 0.1), rel=1e-3) for rate in rates]
    for ratio, advantage, loss in (2.0, 1.0, -1.28), (0.5, -1.0, 0.8):
        clipped, _ = losses.policy_loss(torch.tensor([ratio]).log(), torch.zeros(1), advantage, objectives[0].settings)
        assert clipped.item() == pytest.approx(loss)
    assert cli.json("sql", "SELECT * FROM metrics WHERE name = 'kl'") == []
    adapter = json.loads(next(home.rglob("adapter_config.json")).read_text())
    assert (adapter["r"], adapter["lora_alpha"]) == (64, 64)
