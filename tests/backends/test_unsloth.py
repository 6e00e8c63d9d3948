"""The loader against the signature in Unsloth's released source, which `make test-backends` downloads."""

import ast
import os
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpoctl import UsageError
from grpoctl.core.settings import LoraSettings, ModelSettings
from grpoctl.models.base import describe_base
from grpoctl.models.policy import Policy
from grpoctl.models.unsloth_loader import import_unsloth


@pytest.fixture
def call(tiny_model, monkeypatch):
    """The keywords with which a policy is loaded through Unsloth."""
    given = {}

    def from_pretrained(**keywords):
        given.update(keywords)
        return AutoModelForCausalLM.from_pretrained(keywords["model_name"]), None

    monkeypatch.setitem(
        sys.modules, "unsloth", SimpleNamespace(FastModel=SimpleNamespace(from_pretrained=from_pretrained))
    )
    monkeypatch.setattr(
        "grpoctl.models.unsloth_loader.torch",
        SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True, current_device=int)),
    )
    settings = ModelSettings(name=tiny_model, device="cpu", dtype="fp32", loader="unsloth")
    assert Policy(describe_base(settings), settings, None, LoraSettings()).trainable
    return given


def test_the_named_model_is_loaded_with_unsloths_checkpointing(call, tiny_model):
    assert (call["model_name"], call["use_exact_model_name"]) == (tiny_model, True)
    assert (call["use_gradient_checkpointing"], call["load_in_4bit"]) == ("unsloth", False)


@pytest.mark.skipif("UNSLOTH_WHEELS" not in os.environ, reason="needs Unsloth's wheel: make test-backends")
def test_every_keyword_is_one_that_unsloth_takes(call):
    with zipfile.ZipFile(max(Path(os.environ["UNSLOTH_WHEELS"]).glob("unsloth-*.whl"))) as wheel:
        loader, below = (wheel.read(f"unsloth/models/{name}.py").decode() for name in ("loader", "vision"))
    [fast] = [node for node in ast.parse(loader).body if getattr(node, "name", "") == "FastModel"]
    [method] = [node for node in fast.body if getattr(node, "name", "") == "from_pretrained"]
    named = {argument.arg for argument in method.args.args + method.args.kwonlyargs}
    assert call.keys() - named == {"attn_implementation"} and 'kwargs.get("attn_implementation"' in below


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so():
    with pytest.raises(UsageError, match="Unsloth needs a GPU"):
        import_unsloth()
