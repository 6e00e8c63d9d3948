import shutil
from pathlib import Path

import pytest
import stock
import tiny
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpoctl.learning.learner import Learner

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

NEW = [263, 264]
TEMPLATE = tiny.CHATML.replace("<|im_start|>assistant\n", "<|im_start|>assistant\n<plan>")
WHOLE = {"modules_to_save": ["embed_tokens", "lm_head"]}
ROWS = {"trainable_token_indices": NEW}


@pytest.fixture(autouse=True)
def probe_with_the_new_tokens(monkeypatch):
    monkeypatch.setattr(stock, "PROBE", [40, NEW[0], 50, NEW[1], 60, 70])


def tokenizer_with_new_tokens():
    words = tiny.tokenizer(TEMPLATE)
    words.add_tokens(["<plan>", "</plan>"])
    return words


def stop_in_the_second_step(train, monkeypatch, *options):
    updates, update = [], Learner.update

    def interrupted(*arguments):
        if updates:
            raise KeyboardInterrupt
        updates.append(update(*arguments))
        return updates[0]

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "update", interrupted)
        train("--adapter", "start", *options, checkpoint__save_steps=1, status=130)


def make_adapter(base, save_embedding_layers="auto", **options):
    words = tokenizer_with_new_tokens()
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
        (True, WHOLE, False),
        (False, ROWS, False),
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


def test_a_run_with_added_tokens_resumes_as_if_never_stopped(cli, train, tiny_model, monkeypatch):
    make_adapter(tiny_model, **WHOLE)
    whole = train("--adapter", "start")
    stop_in_the_second_step(train, monkeypatch)
    resumed = cli.json("resume", "run2")
    ours, expected = (load_file(f"{run['adapter']}/adapter_model.safetensors") for run in (resumed, whole))
    torch.testing.assert_close(ours, expected)


def test_a_run_that_began_without_the_added_tokens_goes_on_without_them(cli, train, tiny_models, monkeypatch):
    stock.make_adapter(base := tiny_models(vocab_size=272), "start")  # Spare rows, as Qwen has: 0.1.0 took this one.
    tokenizer_with_new_tokens().save_pretrained("start")
    with monkeypatch.context() as as_then:
        as_then.setattr("grpoctl.models.base._adapter_tokenizer", lambda *_: None)
        stop_in_the_second_step(train, monkeypatch, "--model", base)
    assert not Path(cli.json("resume", "run1")["adapter"], "tokenizer.json").exists()
    (episode,) = cli.json("show", "run1", "--episodes", 1, "--tokens")["episodes"]
    assert episode["tokens"][0]["text"].endswith("assistant\n")


def test_a_server_is_refused_before_it_is_asked(train, tiny_model, monkeypatch):
    make_adapter(tiny_model, **ROWS)
    monkeypatch.setattr("grpoctl.rollout.samplers.vllm_process.find_vllm", lambda _: "vllm")
    assert "--sampler local" in train("--adapter", "start", "--sampler", "vllm", status=2)["error"]


def test_added_tokens_without_weights_are_refused(train, tiny_model):
    make_adapter(tiny_model, save_embedding_layers=False, **ROWS)  # The head is not tied, and was not saved.
    assert "would be random" in train("--adapter", "start", status=2)["error"]
    make_adapter(tiny_model, save_embedding_layers=False)
    assert "has 265 tokens, but there are embeddings for 263" in train("--adapter", "start", status=2)["error"]
    Path("start/tokenizer.json").write_text("{")
    assert "Cannot load the tokenizer" in train("--adapter", "start", status=2)["error"]
