import shutil
from pathlib import Path

import pytest
import stock
import tiny
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

NEW = [263, 264]
TEMPLATE = tiny.CHATML.replace("<|im_start|>assistant\n", "<|im_start|>assistant\n<plan>")
WHOLE = {"modules_to_save": ["embed_tokens", "lm_head"]}
ROWS = {"trainable_token_indices": NEW}


@pytest.fixture(autouse=True)
def probe_with_the_new_tokens(monkeypatch):
    monkeypatch.setattr(stock, "PROBE", [40, NEW[0], 50, NEW[1], 60, 70])


def make_adapter(base, save_embedding_layers="auto", **options):
    words = tiny.tokenizer(TEMPLATE)
    words.add_tokens(["<plan>", "</plan>"])
    torch.manual_seed(1)
    model = stock.load(base)
    model.resize_token_embeddings(len(words), mean_resizing=False)
    model = get_peft_model(model, LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": ["q_proj"]} | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained("start", save_embedding_layers=save_embedding_layers)
    words.save_pretrained("start")
    return stock.logprobs(model.eval())


@pytest.mark.parametrize(
    ("tied", "options", "stack"),
    [
        (False, {}, True),
        (False, WHOLE, False),
        (True, WHOLE, False),
        (False, ROWS, False),
        (True, ROWS, False),
        (True, ROWS | {"save_embedding_layers": False}, False),
        (True, {"target_modules": ["embed_tokens", "q_proj"]}, False),
    ],
)
def test_an_adapter_with_added_tokens_trains_on_and_exports(
    cli, train, live, metric, tiny_models, monkeypatch, tied, options, stack
):
    base = tiny_models(tie_word_embeddings=tied)
    expected = make_adapter(base, **options)
    train("--model", base, "--adapter", "start", lora__stack=stack)
    assert stock.gap(live[0].reference, expected) < 1e-5
    assert stock.gap(live[0].logprobs, expected) > 0.01
    assert max(metric("run1", "sampler_gap")) < 1e-4
    cli("export", "run1", "--out", "adapter")
    cli("export", "run1", "--merged", "--out", "merged")
    for folder, loader in {"adapter": AutoPeftModelForCausalLM, "merged": AutoModelForCausalLM}.items():
        assert stock.gap(live[0].logprobs, stock.logprobs(loader.from_pretrained(folder))) < 1e-4
        assert AutoTokenizer.from_pretrained(folder).encode("<plan></plan>") == NEW
    monkeypatch.chdir("adapter")
    by_card = stock.follow(Path("README.md").read_text())
    assert stock.gap(live[0].logprobs, by_card["logprobs"]) < 1e-4


def test_the_adapters_tokenizer_is_used_and_passed_on_to_later_runs(cli, train, tiny_model):
    make_adapter(tiny_model, **ROWS)
    train("--adapter", "start")
    shutil.rmtree("start")
    train("--adapter", "run1")
    (episode,) = cli.json("show", "run2", "--episodes", 1, "--tokens")["episodes"]
    assert episode["tokens"][0]["text"].endswith("assistant\n<plan>")


def test_added_tokens_without_weights_are_refused(train, tiny_model):
    make_adapter(tiny_model, save_embedding_layers=False, **ROWS)  # The head is not tied, and was not saved.
    assert "would be random" in train("--adapter", "start", status=2)["error"]
    make_adapter(tiny_model, save_embedding_layers=False)
    assert "has 265 tokens, but there are embeddings for 263" in train("--adapter", "start", status=2)["error"]
    Path("start/tokenizer.json").write_text("{")
    assert "Cannot load the tokenizer" in train("--adapter", "start", status=2)["error"]
