from types import SimpleNamespace

import pytest
import stock

from grpoctl.models.policy import Policy

QUICK = ["--steps", 2, "--groups-per-step", 2, "--num-generations", 4, "--max-new-tokens", 4]


@pytest.fixture
def train(cli, letters):
    """`train("--beta", 0.1, lora__r=4)` is a short run's result. It has no held-out tasks unless asked for."""

    def train(*options, status=0, **settings):
        sets = [part for key, value in settings.items() for part in ("--set", f"{key.replace('__', '.')}={value}")]
        arguments = ["train", *letters, *QUICK, "--learning-rate", 0.01, "--holdout", 0, *options, *sets]
        return cli.json(*arguments, status=status)

    return train


@pytest.fixture
def live(monkeypatch):
    """The log-probs of the policy in training, and of its KL reference, at each save: no file has a part in them."""
    seen, save = [], Policy.save

    def watched(policy, folder):
        policy.network.model.eval()
        with policy.reference():
            reference = stock.logprobs(policy.network.model)
        seen.append(SimpleNamespace(policy=policy, logprobs=stock.logprobs(policy.network.model), reference=reference))
        save(policy, folder)

    monkeypatch.setattr(Policy, "save", watched)
    return seen


@pytest.fixture
def metric(cli):
    def metric(run, name):
        return [value for _, value in cli.json("show", run, "--episodes", 0)["metrics"][name]]

    return metric
