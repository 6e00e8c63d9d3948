import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpoctl.core.settings import ModelSettings
from grpoctl.models import adapters
from grpoctl.models.base import describe_base

KINDS = [
    {},
    {"use_dora": True},
    {"bias": "all"},
    {"lora_bias": True},
    {"modules_to_save": ["norm"]},
    {"trainable_token_indices": [1, 2]},
    {"target_modules": ["embed_tokens", "q_proj"]},
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_saved_adapter_has_the_weights_that_peft_would_save(tiny_models, tmp_path, monkeypatch, kind):
    name, asked = tiny_models("qwen2"), []
    config = LoraConfig(**{"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, **kind})
    wrapped = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
    expected = get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    monkeypatch.setattr(adapters, "get_peft_model_state_dict", lambda *_, **__: asked.append(1) or expected)
    adapters.save_adapter(wrapped, describe_base(ModelSettings(name=name)), tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "adapter_model.safetensors"), expected, rtol=0, atol=0)
    assert bool(asked) == bool(kind)
