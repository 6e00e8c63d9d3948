"""Which device a run takes, and what a machine that cannot use its own is told."""

import subprocess
import sys

import pytest
import torch

from grpoctl.core.errors import UsageError
from grpoctl.models.devices import proof
from grpoctl.registry.home import open_home
from grpoctl.session.settings import device
from grpoctl.session.settings.configuration import Asked, configure

WINDOWS = """
import runpy, sys, sysconfig, typer, rich.console
sysconfig.get_config_vars()  # It would look for the files of the platform.
sys.platform, sys.modules["fcntl"], sys.modules["resource"] = "win32", None, None
import grpoctl
try:
    grpoctl.runs()
except grpoctl.UsageError as error:
    print(error)
sys.argv[1:] = ["runs"]
runpy.run_module("grpoctl", run_name="__main__")
"""


@pytest.fixture
def settings_for(home):
    def settings_for(asked):
        with open_home(create=True) as opened:
            return configure(opened, "collect", Asked({"env.name": "extract"} | asked))[0]

    return settings_for


@pytest.fixture
def nvidia(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "NVIDIA_DRIVERS", [tmp_path])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(device, "_is_apple_silicon", lambda: True)
    monkeypatch.setattr(device, "_has_cuda", lambda: False)
    monkeypatch.setattr(device, "_obstacle_to_mps", device._obstacle_to_mps.__wrapped__)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


@pytest.mark.parametrize(("cuda", "cure"), [(None, "install a CUDA build"), ("13.0", "driver to one for CUDA 13.0")])
def test_a_gpu_that_torch_cannot_use_is_named_with_the_cure(nvidia, settings_for, monkeypatch, caplog, cuda, cure):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert settings_for({}).model.device == "cpu"
    assert "Running on the CPU" in caplog.text and cure in caplog.text
    with pytest.raises(UsageError, match=cure):
        settings_for({"model.device": "cuda"})


def test_nothing_is_said_where_the_cpu_was_meant(nvidia, settings_for, monkeypatch, caplog):
    settings_for({"model.device": "cpu"})
    settings_for({"rollout.policy": "noop"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    settings_for({})
    assert "CPU" not in caplog.text


def test_apples_gpu_is_used_with_a_laptops_defaults_once_it_has_proved_itself(mac, settings_for, monkeypatch):
    real = proof.obstacle_to_training
    monkeypatch.setattr(proof, "obstacle_to_training", lambda _: real("cpu"))
    chosen, on_a_cpu = settings_for({}), settings_for({"model.device": "cpu"})
    assert chosen.model.device == "mps"
    assert chosen.model_dump(exclude={"model": {"device"}}) == on_a_cpu.model_dump(exclude={"model": {"device"}})
    assert settings_for({"model.load_in_4bit": True}).model.device == "cpu"


@pytest.mark.skipif(torch.backends.mps.is_built(), reason="needs a torch that cannot use it")
def test_apples_gpu_is_dropped_when_it_cannot_train(mac, settings_for, caplog):
    assert settings_for({}).model.device == "cpu"
    assert "Apple's GPU is not used, because it failed" in caplog.text
    with pytest.raises(UsageError, match=r"model\.device is mps, but it failed"):
        settings_for({"model.device": "mps"})


def test_a_device_with_a_wrong_gradient_fails_its_proof(monkeypatch):
    step = proof._step

    def faulty(model, share_prefixes):
        if share_prefixes:
            model.lm_head.weight.register_hook(lambda gradient: 1.1 * gradient)
        return step(model, share_prefixes)

    monkeypatch.setattr(proof, "_step", faulty)
    assert "did not match" in proof.obstacle_to_training("cpu")


def test_windows_is_told_to_use_wsl_from_python_and_from_the_command_line(home):
    done = subprocess.run([sys.executable, "-c", WINDOWS], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, f"Error: {done.stdout}")
    assert "wsl --install" in done.stdout
