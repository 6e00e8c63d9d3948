"""The agents in examples/, on their real frameworks."""

import json
import re
import socket
import string
import zlib
from pathlib import Path

import pytest
from sandbox_fixtures import require

import grpoctl
from grpoctl.core.messages import QUOTED
from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home

EXAMPLES = Path(__file__).parents[2] / "examples"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def code(text):
    return f"Thought: I will run this.\n<code>\n{text}\n</code>"


def shell(command):
    return call("bash", command=command)


SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo"
CALLS = [call("find_flight", booking="R300"), call("find_gate", flight="FLIGHT"), "GATE"]
REPLIES = {
    "openai_agent": CALLS,
    "agents_sdk_agent": CALLS,
    "langgraph_agent": CALLS,
    "smolagents_agent": [
        code("print(find_flight('R300'))"),
        code("print(find_gate(flight='FLIGHT'))"),
        code("final_answer(GATE)"),
    ],
    "mini_swe_agent": [shell("find_flight R300"), shell("find_gate FLIGHT"), shell(f"{SUBMIT} GATE")],
}
REWRITES = {"smolagents_agent"}  # It adds its own account of the call to each reply.


@pytest.fixture(autouse=True)
def offline(home, monkeypatch):
    """Fails a test in which a framework looks up any host but the gateway."""
    require("bwrap")
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(home.parent))
    monkeypatch.setattr(
        "huggingface_hub.constants.HF_HUB_OFFLINE", True
    )  # Importing bitsandbytes asks it for a kernel.
    monkeypatch.syspath_prepend(EXAMPLES)
    outside, look_up = [], socket.getaddrinfo

    def loopback_only(host, *args, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            outside.append(host)
            raise socket.gaierror(host)
        return look_up(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    yield
    assert not outside


def options(example):
    return {"agent": f"{EXAMPLES / example}.py:agent", "data": [{"prompt": "My booking is R300. Which gate?"}]}


def episodes():
    with open_home() as opened:
        found = EpisodeStore(opened, "run1").read()
    assert [episode.error for episode in found] == [None] * len(found)
    return found


def played(example, replies):
    """The episode in which the policy gives `replies`, with FLIGHT and GATE taken from what it was last shown."""

    def policy(messages):
        reply = replies[sum(message["role"] == "assistant" for message in messages)]
        if found := re.search(r'"(flight|gate)": "?(\w+)', messages[-1]["content"]):
            return reply.replace(found[1].upper(), found[2])
        return reply

    grpoctl.collect(**options(example), policy=policy, reward=lambda completion: 0, num_generations=1)
    (episode,) = episodes()
    return episode


def shown(episode):
    """What the agent answered each reply with."""
    ends = [at for at, m in enumerate(episode.messages) if m.role == "assistant" and not m.extra.get(QUOTED)]
    return [episode.messages[end - 1].content for end in ends[1:]]


@pytest.mark.parametrize("example", REPLIES)
def test_it_finds_the_gate_in_two_dependent_calls(example):
    from airport import FLIGHTS, GATES

    episode = played(example, REPLIES[example])
    assert (episode.messages[-1].content.strip(), episode.outcome) == (str(GATES[FLIGHTS["R300"]]), "finished")
    assert len(episode.restarts) == (2 if example in REWRITES else 0)


@pytest.mark.parametrize("example", REPLIES)
def test_it_trains_a_step_of_several_turns_with_the_first_ratio_1(example, tiny_models):
    """Each reply is a prefilled call and then noise up to a letter, so the agent goes on until its turns run out."""
    result = grpoctl.train(
        {"rollout": {"prefill": REPLIES[example][0], "stop": list(string.ascii_letters)}},
        **options(example),
        model=tiny_models(max_position_embeddings=16384),
        reward=lambda completion: zlib.crc32(completion.encode()) / 2**32,
        **{"steps": 1, "groups_per_step": 1, "num_generations": 2, "max_turns": 2, "max_new_tokens": 64, "holdout": 0},
    )
    assert result["steps"] == 1
    for episode in episodes():
        assert [turn.restart for turn in episode.turns] == [True, example in REWRITES]
        assert episode.outcome == "max_turns"
        assert '{"flight": ' in shown(episode)[0]
    metrics = {name: values[0][1] for name, values in grpoctl.show("run1")["metrics"].items()}
    assert metrics["sampler_gap"] < 1e-5
    assert metrics["grad_norm"] > 0


@pytest.mark.parametrize("example", ["openai_agent", "agents_sdk_agent", "langgraph_agent"])
def test_bad_arguments_are_shown_to_the_policy_and_are_no_error(example):
    episode = played(example, [call("find_flight", code="R300"), call("find_gate", flight=[1]), "I give up."])
    assert [("error" in text.lower()) for text in shown(episode)] == [True, True]
    assert (episode.outcome, episode.restarts) == ("finished", ())


def test_the_agents_sdk_has_a_reply_that_is_cut_off_scored(tiny_model):
    sizes = {"num_generations": 1, "max_new_tokens": 2}
    grpoctl.collect(**options("agents_sdk_agent"), **sizes, model=tiny_model, reward=lambda completion: -1)
    assert [(episode.outcome, episode.reward) for episode in episodes()] == [("max_tokens", -1)]


def test_smolagents_runs_code_in_the_sandbox_which_outlives_mistakes(write):
    here = Path(write("here.txt", "")).absolute()
    steps = [
        f"import os; kept = os.path.exists('{here}')",
        "os.system('echo x'); find_gate()",
        "print('It is', kept)",
        "os._exit(0)",
    ]
    _, mistake, seen, crash = shown(played("smolagents_agent", list(map(code, [*steps, "final_answer(1)"]))))
    assert "TypeError" in mistake
    assert "It is False" in seen
    assert "crashed" in crash


def test_mini_swe_agent_runs_commands_in_the_sandbox(write):
    here = Path(write("here.txt", "")).absolute()
    (seen,) = shown(played("mini_swe_agent", [shell(f"test -e {here} || echo absent"), shell(f"{SUBMIT} 1")]))
    assert "absent" in seen
