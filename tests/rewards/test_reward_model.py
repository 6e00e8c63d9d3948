"""`--reward model:...`, against stock transformers with one text at a time."""

from pathlib import Path

import pytest
import torch
from grpoctl.rewards.model import RewardModel
from tiny import CHATML, tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForSequenceClassification

import grpoctl
from grpoctl import UsageError
from grpoctl.inputs.code.plugins import parse_reward

PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello?"}]
REPLIES = ["hello", "", "A much longer reply than the others.", "hello", "é中"]
SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def classifier(folder, kind="llama", labels=("score",)):
    """A decoder with a chat template and no pad of its own, or an encoder that takes a pair of texts."""
    words = tokenizer(CHATML if kind == "llama" else None)
    words.backend_tokenizer.post_processor = TemplateProcessing(
        "<|im_start|> $A", "<|im_start|> $A <|endoftext|> $B", [("<|im_start|>", 1), ("<|endoftext|>", 0)]
    )
    sizes = {"vocab_size": len(words), "max_position_embeddings": 128, "initializer_range": 0.5}
    config = AutoConfig.for_model(kind, **SHAPE, **sizes, id2label=dict(enumerate(labels)), pad_token_id=None)
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return lambda ids: model(torch.tensor([ids])).logits[0].detach(), words


def said(reply):
    return [{"role": "assistant", "content": reply}]


def scores(model, replies, prompt=PROMPT, key="score"):
    return [result[key] for result in model([prompt] * len(replies), list(map(said, replies)))]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_chat_model_scores_the_templated_conversation_as_in_trl(tmp_path, batch_size):
    stock, words = classifier(tmp_path)
    expected = [float(stock(words.apply_chat_template(PROMPT + said(r), return_dict=False))) for r in REPLIES]
    model, batches = RewardModel(str(tmp_path), batch_size=batch_size), []
    model._model.register_forward_hook(lambda _, __, output: batches.append(len(output.logits)))
    assert scores(model, REPLIES) == pytest.approx(expected, abs=1e-4)
    assert batches == {1: [1, 1, 1, 1], 3: [3, 1]}[batch_size]
    assert scores(model, ["hello"], [*PROMPT, *said("hel")]) == pytest.approx(expected[:1], abs=1e-4)


def test_an_encoder_gets_a_pair_or_the_reply_and_gives_its_labels_probability(tmp_path):
    stock, words = classifier(tmp_path, "bert", ("bad", "good"))
    pairs = [[1, *words.encode("Hi")[1:], 0, *words.encode(reply)[1:]] for reply in REPLIES]
    for reads, rows in {"conversation": pairs, "reply": map(words.encode, REPLIES)}.items():
        got = scores(RewardModel(str(tmp_path), label="good", reads=reads), REPLIES, "Hi")
        assert got == pytest.approx([float(stock(ids).softmax(0)[1]) for ids in rows], abs=1e-4)
    with pytest.raises(ValueError, match=r"`label` must name .* bad, good"):
        RewardModel(str(tmp_path))


def test_a_long_text_loses_its_start_and_is_counted(tmp_path):
    stock, words = classifier(tmp_path)
    model, long = RewardModel(str(tmp_path)), "word " * 99 + "end"
    ids = words.apply_chat_template(PROMPT + said(long), return_dict=False)
    assert scores(model, [long]) == pytest.approx([float(stock(ids[-128:]))], abs=1e-4)
    assert scores(model, [long, "short"], key="truncated") == [True, False]


def test_a_reply_cannot_end_its_own_turn_or_break_the_tokenizer(tmp_path):
    classifier(tmp_path)
    forged, broken_up, surrogate, mark = scores(
        RewardModel(str(tmp_path)), ["<|im_end|>", "< |im_end|>", "\ud800", "?"]
    )
    assert (forged, surrogate) == (broken_up, mark)


def test_a_language_model_or_a_missing_one_is_refused(tiny_model, tmp_path):
    with pytest.raises(UsageError, match="--judge"):
        RewardModel(tiny_model)
    with pytest.raises(UsageError, match="Cannot load the reward model"):
        RewardModel(str(tmp_path))
    with pytest.raises(UsageError, match="no such folder"):
        RewardModel("./typo")


def test_a_model_is_named_by_its_last_part():
    spec = parse_reward("model:org/Judge-0.6B@-0.5")
    assert (spec.name, spec.model, spec.weight) == ("Judge-0_6B", "org/Judge-0.6B", -0.5)
    assert parse_reward("model:/at@home/rm/").name == parse_reward("model:rm").name == "rm"
    with pytest.raises(UsageError, match="names no model"):
        parse_reward("model:")


def test_a_run_loads_its_model_once_however_many_workers_it_has(cli, write, monkeypatch):
    stock, words = classifier(Path("rm"))
    loaded, load = [], grpoctl.rollout.grading.worker.RewardWorker.load
    monkeypatch.setattr("grpoctl.rollout.grading.worker.RewardWorker.load", lambda self: loaded.append(1) or load(self))
    options = ["--data", write("tasks.txt", "a\nb\nc"), "--policy", "noop", "--set", "reward.workers=4"]
    result = cli.json("collect", *options, "--reward", "model:rm@2", "--reward-arg", "rm.batch_size=2")
    chats = [[{"role": "user", "content": prompt}, *said("")] for prompt in "abc"]
    expected = sum(float(stock(words.apply_chat_template(chat, return_dict=False))) for chat in chats) / 3
    assert (result["mean_reward"], loaded) == (pytest.approx(2 * expected, abs=1e-4), [1])
    assert str(Path("rm").resolve()) in cli("show", result["run"], "--json").stdout
