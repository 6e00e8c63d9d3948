"""The recipe, with a tiny model in real sandboxes."""

import json
from pathlib import Path

import pytest

from grpoctl.rollout.samplers.tree_sampler import TreeSampler


@pytest.mark.parametrize("sandbox_settings", ["bubblewrap"], indirect=True)
def test_the_recipe_trains_and_each_of_its_settings_acts(cli, write, tiny_model, sandbox_settings, monkeypatch):
    requests, submit = [], TreeSampler.submit
    monkeypatch.setattr(TreeSampler, "submit", lambda self, request: requests.append(request) or submit(self, request))
    write("first.py", "def token(completion_ids, **_):\n    return [ids[0] for ids in completion_ids]\n")
    sizes = ["--steps", 2, "--groups-per-step", 1, "--num-generations", 2, "--max-new-tokens", 2, "--holdout", 0]
    tasks = ["--env-arg", "max_lines=1", "--reward", "first.py:token"]
    result = cli("train", "--recipe", "rlm-forge", "--model", tiny_model, *sizes, *tasks, "--json")
    metrics = {name: [value for _, value in pairs] for name, pairs in cli.json("show", "run1")["metrics"].items()}

    assert "quantised to NF4" in result.stderr
    assert len(requests) == 2 * 2 * 6
    assert {(request.decoding.temperature, request.decoding.top_p) for request in requests} == {(0.7, 0.95)}
    assert metrics["learning_rate"] == pytest.approx([0.5e-5, 1e-5])
    assert metrics["beta"] == [0.1, 0.1] and metrics["kl"][0] == 0 < metrics["kl"][1]
    adapter = json.loads(Path(json.loads(result.stdout)["adapter"], "adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"]) == (16, 32)
