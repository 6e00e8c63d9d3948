"""Ids, log-probs and gradients with images, against transformers with `pixel_values`."""

import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tiny_vision import picture, stock_logprobs
from transformers import AutoModelForImageTextToText, AutoProcessor

from grpoctl import Message, Task
from grpoctl.core.episode import Episode, Turn
from grpoctl.core.images import FAMILIES
from grpoctl.core.settings import LoraSettings, ModelSettings, RolloutSettings
from grpoctl.models.base import describe_base
from grpoctl.models.image_embedding import ImageEmbedding
from grpoctl.models.policy import Policy
from grpoctl.models.probing import perturbed
from grpoctl.session.weights import open_chat

TRAIN = ["--steps", 2, "--groups-per-step", 3, "--learning-rate", 0.01, "--holdout", 0, "--set", "train.guard=false"]
LOOKS = """
    from tiny_vision import picture
    from grpoctl import Env, Message, Step

    class Looks(Env):
        def reset(self, task):
            return [Message("user", "Look.", images=[picture(task.seed)])]

        def step(self, reply):
            parts = [{"type": "text", "text": "Now"}, {"type": "image", "image": picture(reply.content, (30, 12))}]
            return Step([{"role": "user", "content": parts}], reward=sum(map(ord, reply.content)) % 7)
"""


def opened(folder, shared=True, **lora):
    settings = ModelSettings(name=folder, device="cpu", dtype="fp32", share_prefixes=shared)
    policy = Policy(base := describe_base(settings), settings, lora=LoraSettings(r=2, **lora))
    return policy, open_chat(base, RolloutSettings())


def asked(chat, *pictures):
    first, *rest = pictures
    parts = [{"type": "image", "image": first}, {"type": "text", "text": "What?"}]
    message = {"role": "user", "content": parts + [{"type": "image", "image": each} for each in rest]}
    turn = Turn(tuple(chat.prompt([Message.of(message)])), (70, 80, 90), (), True)
    return message, Episode(Task(""), messages=(Message.of(message),), turns=(turn,))


@pytest.mark.parametrize(
    ("family", "shared", "vision"),
    [*((family, True, False) for family in FAMILIES), ("idefics3", False, False), ("idefics3", True, True)],
)
def test_ids_logprobs_and_gradients_are_those_of_transformers(home, seeing_models, family, shared, vision):
    policy, chat = opened(folder := seeing_models(family), shared, vision=vision)
    processor = AutoProcessor.from_pretrained(folder)
    # The first two have the same placeholders and the same text.
    cases = [asked(chat, picture(1)), asked(chat, picture(2)), asked(chat, picture(1), picture(3, (40, 12)))]
    for message, episode in cases:
        theirs = processor.apply_chat_template([message], add_generation_prompt=True, tokenize=True)[0]
        assert [processor.image_token_id if id_ < 0 else id_ for id_ in episode.turns[0].prompt_ids] == list(theirs)
    with perturbed(policy.network.model):
        policy.save(home.parent)
        ours = policy.network.logprobs([row for _, episode in cases for row in episode.contexts()])
        ours.sum().backward()
    stock = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(folder), ".", is_trainable=True)
    expected = torch.cat([stock_logprobs(stock, processor, episode) for _, episode in cases])
    expected.sum().backward()
    assert policy.network.shares_prefixes == bool(policy.network.cpu_forward) == shared
    assert (expected[:3] - expected[3:6]).abs().max() > 0.01
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    gradients = {name: p.grad for name, p in stock.get_base_model().named_parameters() if p.requires_grad}
    torch.testing.assert_close({name: p.grad for name, p in policy.trainable.items()}, gradients, atol=1e-4, rtol=1e-3)
    assert any("vision_model" in name and grad.any() for name, grad in gradients.items()) == vision


@pytest.mark.parametrize("targets", [["all-linear"], ["q_proj"]])
def test_lora_leaves_the_tower_alone_on_text_too(seeing_models, targets):
    policy, _ = opened(seeing_models("gemma3"), targets=targets)
    assert policy.trainable and all(".language_model." in name for name in policy.trainable)


def test_the_placeholder_stays_text_in_a_message(seeing_models):
    _, chat = opened(seeing_models())
    ids = chat.prompt([Message("user", "<image>\ufdd2", images=[picture(1)])])
    assert sum(id_ < 0 for id_ in ids) == 20 and chat.tokenizer.convert_tokens_to_ids("<image>") not in ids


@pytest.mark.parametrize("setting", ["train.lag=0", "train.lag=1", "model.share_prefixes=false"])
def test_each_image_is_encoded_once_for_sampler_reference_and_update(cli, pictures, episodes, monkeypatch, setting):
    encoded, encode = [], ImageEmbedding._encode
    monkeypatch.setattr(ImageEmbedding, "_encode", lambda self, key: encoded.append(key) or encode(self, key))
    cli("train", *pictures, *TRAIN, "--steps", 3, "--beta", 0.1, "--set", setting)
    assert len(encoded) == len(set(encoded)) == 6 and len(episodes()) == 27


@pytest.mark.parametrize(("vision", "times"), [("false", 1), ("true", 2)])
def test_the_final_test_encodes_again_only_if_the_tower_trained(cli, pictures, episodes, monkeypatch, vision, times):
    encoded, encode = set(), ImageEmbedding._encode
    monkeypatch.setattr(ImageEmbedding, "_encode", lambda self, key: encoded.add((self, key)) or encode(self, key))
    cli("train", *pictures, "--steps", 1, "--groups-per-step", 2, "--set", f"lora.vision={vision}")
    [tested] = {episode.messages[0].images[0].key for episode in episodes(split="test")}
    assert [key for _, key in encoded].count(tested) == times


@pytest.mark.parametrize("export", [[], ["--merged"]])
def test_an_export_loaded_by_its_card_gives_what_was_sampled(cli, write, seeing_models, episodes, monkeypatch, export):
    options = ["--env", write("looks.py", LOOKS) + ":Looks", "--max-turns", 2, "--max-new-tokens", 3]
    options += ["--num-generations", 2, "--set", "model.processor_kwargs.do_image_splitting=false"]
    cli("train", "--model", seeing_models(), *options, *TRAIN, "--set", "checkpoint.save_steps=1")
    cli("export", "run1@1", "--out", "out", *export)
    monkeypatch.chdir("out")
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], card := {})
    for episode in episodes(step=2):
        assert sum(id_ < 0 for turn in episode.turns for id_ in turn.prompt_ids) == 8
        shown = Episode(episode.task, messages=episode.messages[:-1], turns=episode.turns)
        sampled = torch.tensor([value for turn in episode.turns for value in turn.logprobs])
        torch.testing.assert_close(stock_logprobs(card["model"], card["processor"], shown), sampled, atol=1e-4, rtol=0)
    trained = load_file(next(Path("../home/runs/run1/checkpoints/step-1").glob("*.safetensors")))
    assert max(weight.abs().max() for name, weight in trained.items() if "lora_B" in name) > 1e-3
