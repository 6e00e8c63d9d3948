import shutil
from importlib import metadata

import pytest
from safetensors.torch import load_file


@pytest.fixture
def doctor(cli, tiny_model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    monkeypatch.setattr("grpoctl.phases.upkeep.doctor.LOW_DISK", 0)
    return lambda *options, status=0: cli.json("doctor", "--model", tiny_model, *options, status=status)


def test_a_sound_machine_passes_and_the_estimate_counts_the_real_weights(doctor, tiny_model):
    result, full = doctor(), doctor("--set", "lora.enabled=false", "--set", "train.gradient_checkpointing=true")
    assert [check["name"] for check in result["checks"]] == ["device", "versions", "sandbox", "disk", "hub", "memory"]
    stored = sum(weight.nbytes for weight in load_file(f"{tiny_model}/model.safetensors").values())
    assert (result["memory"]["weights"], full["memory"]["optimiser"]) == (stored, 3 * stored)
    assert result["memory"]["optimiser"] == 16 * 2 * 16 * (5 * 128 + 2 * 96)


def test_with_a_lag_the_cache_the_activations_and_a_copy_of_what_trains_are_held_together(doctor):
    plain, lagging = (doctor("--set", f"train.lag={lag}")["memory"] for lag in (0, 1))
    assert lagging["peak"] - plain["peak"] == plain["optimiser"] // 4 + min(plain["cache"], plain["activations"])


def test_a_model_to_distil_from_is_counted_unless_it_shares_the_base_or_is_served(doctor, tiny_model, tmp_path):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    sources = tiny_model, other, "http://127.0.0.1:8000"
    shared, loaded, served = (doctor("--set", f"distill.source={name}")["memory"]["weights"] for name in sources)
    assert loaded == 2 * shared == 2 * served


def test_a_gpu_that_torch_was_not_built_for_is_a_problem(doctor, monkeypatch, tmp_path):
    monkeypatch.setattr("grpoctl.session.settings.device.NVIDIA_DRIVERS", [tmp_path])
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "install a CUDA build" in doctor(status=1)["checks"][0]["detail"]


def test_a_conflict_of_versions_is_named(doctor, monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.1" if name == "sqlite-utils" else version(name))
    [problem] = [check for check in doctor(status=1)["checks"] if check["status"] == "problem"]
    assert problem["detail"] == "grpoctl needs sqlite-utils>=4.0, and 0.1 is installed"


def test_a_server_that_shares_the_device_is_counted(doctor):
    vllm = ["--set", "sampler.kind=vllm", "--set", "sampler.command=sh"]
    shared, apart = doctor(*vllm)["memory"], doctor(*vllm, "--set", "sampler.devices=[1]")["memory"]
    one_episode = shared["episode_tokens"] * 2 * 2 * 32 * 4  # Layers, keys and values, their width, bytes.
    assert (shared["server"], apart["server"]) == (shared["weights"] + one_episode + 1.5e9, 0)
    assert shared["peak"] == shared["weights"] + shared["optimiser"] + shared["server"]
