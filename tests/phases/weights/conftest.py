import socket
import time
from types import SimpleNamespace

import pytest
import stock
from hub_server import TOKEN, Hub
from huggingface_hub import constants, hf_api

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


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub on loopback, which is the only one that this process and its children know, logged in."""
    server, cache, lookup = Hub().start(), tmp_path / "hf", socket.getaddrinfo
    variables = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
    for name, value in (variables | {"HF_HOME": cache, "HF_HUB_CACHE": cache, "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    read_at_import = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_TOKEN_PATH": str(cache / "token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in read_at_import.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)

    def only_the_server(host, port, *more, **options):
        assert (host, port) == server.server_address
        return lookup(host, port, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_server)
    monkeypatch.setattr(time, "sleep", lambda _, sleep=time.sleep: sleep(0.001))  # The client's waits between tries.
    yield server
    server.shutdown()
    server.server_close()
