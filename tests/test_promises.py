"""What is released keeps working: programs written against it, and the homes that it wrote."""

import json
import shutil
from pathlib import Path

import contract
import pytest
import torch
from safetensors.torch import load_file

from grpoctl.registry.files import digest


@pytest.fixture
def enter(cli, monkeypatch):
    def enter(kept):
        monkeypatch.chdir(shutil.copytree(kept, "copy"))
        monkeypatch.setenv("GRPOCTL_HOME", "home")
        monkeypatch.setattr("huggingface_hub.get_token", lambda: None)

    return enter


def test_no_command_flag_setting_key_view_or_function_has_gone(enter):
    enter(contract.HOMES / "0.1.0")
    kept, present = set(contract.KEPT.read_text().splitlines()), contract.present()
    assert sorted(kept - present) == []
    assert sorted(present - kept) == [], "To promise these too, run: python tests/contract.py"


@pytest.mark.parametrize("kept", [path.parent for path in contract.HOMES.glob("*/home")], ids=lambda path: path.name)
def test_a_kept_home_opens_whole_and_goes_on(cli, enter, kept):
    enter(kept)
    for query, rows in json.loads(Path("rows.json").read_text()).items():
        assert [{key: row[key] for key in rows[0]} for row in cli.json("sql", query)] == rows
    for run in cli.json("runs"):
        files = cli.json("show", run["name"])["files"]
        assert all(digest(Path(file["path"])) == file["sha256"] for file in files)
    assert cli.json("resume", "stopped")["test"]["episodes"] > 0
    adapters = [
        load_file(f"home/runs/{run}/checkpoints/step-2/adapter_model.safetensors") for run in ("stopped", "trained")
    ]
    torch.testing.assert_close(*adapters, atol=1e-4, rtol=0)
    assert cli.json("resume", "trained", "--steps", 3)["steps"] == 3
    assert cli.json("compare", "played", "trained")["tasks"] == 8


def test_a_kept_sweep_of_a_mixture_finishes_its_paused_candidate(cli, enter):
    enter(contract.HOMES / "0.2.0")
    loser = cli.json("resume", "swept")["runs"][-1]
    assert loser["status"] == "paused"
    assert set(cli.json("resume", loser["run"])["test"]["by_source"]) == {"prompts", "watched"}


def test_a_run_that_began_without_the_guard_goes_on_without_it_and_its_child_has_it(cli, enter):
    enter(contract.HOMES / "0.1.0")
    cli("resume", "trained", "--steps", 3)
    cli("train", "--adapter", "trained", "--steps", 1, "--name", "child")
    assert cli.json("sql", "SELECT run FROM metrics WHERE name = 'step_scale'") == [{"run": "child"}]
