"""Each family through one step of a chat with a tool. `WRITE_TABLE=1 pytest` writes the rows into the manual."""

import os
import re
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import stock
import torch
from families import FAMILIES, PLAIN_CALL

import grpoctl
from grpoctl import Env, Message, Step, Task
from grpoctl.registry.episodes import EpisodeStore, Filter
from grpoctl.registry.home import open_home

PAGE = Path(__file__).parents[3] / "docs/tested.md"
TERMS = {"type": "array", "items": {"type": "integer"}, "description": "Numbers."}
SCHEMA = {"type": "object", "properties": {"terms": TERMS}, "required": ["terms"]}
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"terms": [2, 3]}}}]
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 3?"}]


class Sum(Env):
    """A system message, a question, a tool's result and a second question."""

    tools = ({"type": "function", "function": {"name": "add", "description": "Sum.", "parameters": SCHEMA}},)

    def tasks(self, split):
        return [Task("sum")] * (split == "train")

    def reset(self, task):
        self.heard = []
        return list(map(Message.of, OPENING))

    def step(self, reply):
        self.heard.append([reply.thought, reply.text, reply.extra["tool_calls"]])
        if len(self.heard) < 3:
            return Step([Message("tool", "5") if len(self.heard) == 1 else Message("user", "Sure?")])
        return Step(reward=float(reply.text == "Yes"), done=True, info={"heard": self.heard})


def dictate(monkeypatch, family, words):
    """Random weights call no tool, so the draw of each token is replaced. Its log-prob is still the sampler's own."""
    asked = defaultdict(dict)

    def token(request):
        turn = asked[request.stream].setdefault(request, len(asked[request.stream]))
        last = ("Yes", "No")[[*asked].index(request.stream) % 2]
        reply = [family.calling("Add."), family.saying("Done.", "5"), family.saying("Hm.", last)][turn]
        return words.encode(reply, add_special_tokens=False)[len(request.ids)]

    monkeypatch.setattr("grpoctl.rollout.samplers.picking._draw", lambda _, __, rs: torch.tensor([*map(token, rs)]))


def as_the_template_goes_on(family, words):
    """For the second and third turns, all that stock transformers would show."""
    called = [
        {"role": "assistant", "content": "", "tool_calls": CALLS},
        {"role": "tool", "name": "add", "content": "5"},
    ]
    if plain := family.call == PLAIN_CALL:
        called = [{"role": "assistant", "content": PLAIN_CALL}, {"role": "user", "content": "Result: 5"}]
    later = [{"role": "assistant", "content": "5"}, {"role": "user", "content": "Sure?"}]
    options = {"tools": None if plain else list(Sum.tools), "tokenize": False, "add_generation_prompt": True}
    chats = ([OPENING[1], *called], [OPENING[1], *called, *later])
    return [words.apply_chat_template(chat, **options, **family.arguments) for chat in chats]


def record(name, row):
    pattern = re.compile(rf"^\| {re.escape(name)} \|.*$", re.MULTILINE)
    if os.environ.get("WRITE_TABLE"):
        PAGE.write_text(pattern.sub(lambda _: row, PAGE.read_text()))
    assert pattern.findall(PAGE.read_text()) == [row]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_on_a_chat_with_thinking_and_a_tool(cli, live, metric, tiny_models, monkeypatch, name):
    family = FAMILIES[name]
    words, base = family.tokenizer(), Path("base").absolute()
    sizes = {"vocab_size": 320} | ({"vocab_size_per_layer_input": 320} if family.architecture == "gemma4" else {})
    shutil.copytree(tiny_models(family.architecture, **sizes), base)
    words.save_pretrained(base)
    dictate(monkeypatch, family, words)
    settings = {"rollout.chat_template_kwargs": family.arguments, "data.holdout": 0}
    limits = {"steps": 1, "groups_per_step": 1, "num_generations": 2, "max_turns": 3, "max_new_tokens": 200}
    grpoctl.train(model=base, env=Sum, learning_rate=1e-3, settings=settings, name="run", **limits)
    with open_home() as home:
        episode, other = EpisodeStore(home, "run").find(Filter(split="train"))

    assert episode.info["heard"][:2] == [["Add.", "", CALLS], ["Done.", "5", []]]
    assert {episode.reward, other.reward} == {0, 1}
    first, *shown = (words.decode(turn.prompt_ids) for turn in episode.turns)
    assert "Be brief." in first and "Sum." in first and first.count("<s>") <= 1
    ends = [family.call_end or family.end, family.end.replace("<|return|>", "<|end|>")]
    for end, added, whole in zip(ends, shown, as_the_template_goes_on(family, words), strict=True):
        assert whole.endswith(end + added)

    [(ids, sampled)] = episode.contexts()
    with torch.no_grad():
        logprobs = (start := stock.load(base))(torch.tensor([ids])).logits[0].log_softmax(-1)
    ours = [logprob for turn in episode.turns for logprob in turn.logprobs]
    assert stock.gap(ours, [logprobs[at - 1, ids[at]] for at in sampled]) < 1e-4
    assert max(metric("run", "sampler_gap")) < 1e-4

    cli("export", "run", "--out", "out")
    monkeypatch.chdir("out")
    reloaded = stock.follow(Path("README.md").read_text())
    assert (
        stock.gap(reloaded["logprobs"], live[-1].logprobs) < 1e-4 < stock.gap(stock.logprobs(start), live[-1].logprobs)
    )
    assert reloaded["prompt"] == words.apply_chat_template(stock.HELLO, tokenize=False)

    cells = [
        f"`{start.config.model_type}`",
        f"`{family.template}`",
        "plain" if "To call one" in first else "its own",
        "shared" if live[-1].policy.network.shares_prefixes else "plain",
    ]
    record(name, f"| {name} | {' | '.join(cells)} |")
