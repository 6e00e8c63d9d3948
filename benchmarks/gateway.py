"""What the gateway costs, with the `openai` client as the agent.

step:  a training step through it, against the same work as an `Env`
crowd: 256 agents at once, with their requests counted from end to end
turns: the tokens computed in a training step, as the turns grow tenfold
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from workload import ENVIRONMENT, GROUP, Shape, texts

os.environ.update(ENVIRONMENT | dict(os.environ))
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import our_side
import tiny
from openai import OpenAI

import grpoctl
from grpoctl.models.network import Network
from grpoctl.models.prefix.tree import PrefixTree
from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home
from grpoctl.rollout.samplers.tree_sampler import TreeSampler

# Smaller than the workload's `agent`, so the gateway's share of a step is larger.
SHAPE = Shape(128, 16, 1, turns=3, observation=32)
PAIRS, AGENTS = 4, 256


def talk(task: dict[str, Any], llm: Any, asking: Callable[[], object] = lambda: None) -> list[str]:
    """Play as `our_side.Words` does, and give the replies."""
    messages: list[Any] = [{"role": "user", "content": task["prompt"]}]
    with OpenAI(base_url=llm.base_url, api_key=llm.api_key, max_retries=0) as client:
        for _ in range(task["turns"]):
            asking()
            reply = client.chat.completions.create(model=llm.model, messages=messages).choices[0].message.content
            observation = random.Random(reply).choice(task["observations"])
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": observation}]
    return [message["content"] for message in messages[1::2]]


def agent(task: dict[str, Any], llm: Any) -> None:
    talk(task, llm)


def rows(folder: Path, prompts: list[str], turns: int, observations: list[str]) -> str:
    lines = (json.dumps({"prompt": prompt, "turns": turns, "observations": observations}) for prompt in prompts)
    (file := folder / "rows.jsonl").write_text("\n".join(lines))
    return str(file)


def episodes(result: Any) -> list[Any]:
    with open_home() as home:
        return EpisodeStore(home, result["run"]).read()


def step(folder: Path) -> None:
    made = texts(SHAPE, 2)
    (folder / "texts.json").write_text(json.dumps(made))
    data = rows(folder, made["prompts"], SHAPE.turns, made["observations"])
    sides = {"Env": {}, "agent": {"env": {"agent": f"{__file__}:agent"}, "data.path": data}}
    print(f"step: {GROUP} episodes of {SHAPE.prompt} + {SHAPE.completion} tokens, in {SHAPE.turns} turns", flush=True)

    def second_step(side: str) -> float:
        ends: list[float] = []
        result = our_side.train(SHAPE, 2, folder, lambda: ends.append(time.perf_counter()), **sides[side])
        lengths = [len(ids) for episode in episodes(result) for ids, _ in episode.contexts()]
        assert lengths == [SHAPE.prompt + SHAPE.completion] * 2 * GROUP, (side, lengths)
        return ends[-1] - ends[-2]

    ratios = []
    for pair in range(PAIRS):
        took = {side: second_step(side) for side in sorted(sides, reverse=bool(pair % 2))}
        ratios.append(took["agent"] / took["Env"])
        print(f"  Env {took['Env']:.2f} s, agent {took['agent']:.2f} s: {ratios[-1]:.3f}", flush=True)
    print(f"  median ratio {statistics.median(ratios):.3f}")


def crowd(folder: Path) -> None:
    turns, sent, answered = 4, [], []
    together = threading.Barrier(AGENTS, timeout=120)

    def member(task: dict[str, Any], llm: Any) -> float:
        def asking() -> None:
            together.wait()  # Each round of requests leaves at once.
            sent.append(task["prompt"])

        answered.extend((task["prompt"], reply) for reply in talk(task, llm, asking))
        return 0

    data = rows(folder, [f"Task {n}." for n in range(AGENTS // GROUP)], turns, ["Go on."])
    result = grpoctl.collect(
        {"rollout": {"retries": 0, "ignore_eos": True}, "data.holdout": 0},
        **{"config": "", "agent": member, "data": data, "model": tiny.make_model(folder), "max_new_tokens": 8},
        **{"num_generations": GROUP, "max_concurrency": AGENTS, "seeds": f"0:{AGENTS // GROUP}"},
    )
    played = episodes(result)
    stored = [(e.task.data["prompt"], m.text) for e in played for m in e.messages if m.role == "assistant"]
    errors = sum(episode.outcome == "error" for episode in played)
    print(f"crowd: {len(played)} agents at once, {turns} requests each, no retries")
    print(f"  {len(sent)} sent, {len(answered)} answered, {len(stored)} stored, {errors} errors", flush=True)
    assert len(sent) == len(stored) == AGENTS * turns
    assert Counter(answered) == Counter(stored)


def turns(folder: Path) -> None:
    print(f"turns: a step of {GROUP} episodes")
    for count in (4, 40):
        tokens = tokens_computed(folder, count)
        distinct = tokens.pop("distinct")
        shares = ", ".join(f"{name} computes {value} ({value / distinct:.2f})" for name, value in tokens.items())
        print(f"  {count} turns: {distinct} distinct tokens; {shares}", flush=True)


def tokens_computed(folder: Path, turns: int) -> dict[str, int]:
    """The tokens that pass through the model in a training step, and those in its episodes' prefix tree."""
    totals: list[int] = []
    networks: set[Network] = set()
    tokens, advance = Counter[str](), TreeSampler.advance

    def counted(sampler: TreeSampler) -> Any:
        networks.add(sampler.network)
        totals.append(before := sampler.network.tokens_computed)
        finished = advance(sampler)
        tokens["sampling"] += sampler.network.tokens_computed - before
        return finished

    with patch.object(TreeSampler, "advance", counted):
        result = grpoctl.train(
            {"rollout.ignore_eos": True, "reward.functions": [f"{Path(__file__).with_name('workload.py')}:untied"]},
            **{"config": "", "agent": agent, "data": rows(folder, ["Begin."], turns, ["Go on."]), "holdout": 0},
            **{"model": tiny.make_model(folder), "max_new_tokens": 8, "num_generations": GROUP},
            **{"steps": 1, "groups_per_step": 1},
        )
    (network,) = networks
    tokens["learning"] = network.tokens_computed - totals[0] - tokens["sampling"]
    tree = PrefixTree()
    for episode in episodes(result):
        for ids, _ in episode.contexts():
            tree.extend([], ids)
    tokens["distinct"] = len(tree)
    return tokens


def main() -> None:
    parts = {part.__name__: part for part in (step, crowd, turns)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["GRPOCTL_HOME"] = str(Path(folder, "home"))
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
