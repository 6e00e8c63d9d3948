"""Agents' results, limits and failures, with scripted policies."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
import urllib.request

import numpy as np
import openai
import pytest
from agent.agent_rig import alive, play
from gateway_clients import Chat
from rollout import rig
from sandbox_fixtures import require

from grpoctl import Task
from grpoctl.core.episode import RAN_OUT, Episode
from grpoctl.core.messages import QUOTED
from grpoctl.rollout.grading.arguments import completion_of
from grpoctl.rollout.players import Reply

ASK = """
import json, os, sys, urllib.request
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": json.load(sys.stdin).get("say", "hi")}]})
headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body.encode(), headers)
print("chatter", json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"] + "!", sep="\\n")
"""


def client(llm, text="hi"):
    return Chat(llm.anthropic_base_url, llm.api_key).say(text)


def returning(value):
    return lambda task, llm: (client(llm).ask(), value)[1]


@pytest.mark.parametrize(
    ("value", "reward", "success", "completion"),
    [
        (0.5, 0.5, None, "HI"),
        (np.float32(2), 2, None, "HI"),
        (True, 1, True, "HI"),
        (np.False_, 0, False, "HI"),
        (None, None, None, "HI"),
        ("7", None, None, "7"),
        ("", None, None, ""),
    ],
)
def test_a_number_is_the_reward_and_a_string_the_completion(value, reward, success, completion):
    (episode,) = play(returning(value))
    assert (episode.outcome, episode.reward, episode.success) == ("finished", reward, success)
    assert completion_of(episode)[-1]["content"] == completion


@pytest.mark.parametrize("value", [float("nan"), 10**400, {"score": 1}, np.ones(2), "ungraded", None])
def test_any_other_result_is_an_error(value):
    (episode,) = play(returning(value), graded=False)
    assert (episode.outcome, episode.reward) == ("error", None)
    assert episode.error.startswith("The agent returned")


def test_an_agent_that_never_reaches_the_policy_has_no_score():
    (episode,) = play(lambda task, llm: 1.0)
    assert (episode.outcome, episode.reward) == ("error", None)
    assert "llm.base_url" in episode.error


def test_the_policys_failure_is_no_score_though_the_agent_catches_it():
    def agent(task, llm):
        with pytest.raises(openai.BadRequestError):
            client(llm).ask()
        return 0

    (episode,) = play(agent, lambda env, messages: 1 / 0)
    assert (episode.outcome, episode.error.splitlines()[-1]) == ("error", "ZeroDivisionError: division by zero")


def test_a_key_is_spent_with_its_episode_and_not_stored():
    keys = []

    def agent(task, llm):
        keys.append(llm.api_key)
        if keys[1:]:
            with pytest.raises(openai.AuthenticationError):
                Chat(llm.anthropic_base_url, keys[0]).say("hi").ask()
        client(llm, f"my key is {llm.api_key}").ask()
        raise KeyError(llm.api_key)

    episodes = play(agent, lambda *_: Reply("no"), rig.blanks(samples=2), max_concurrency=1)
    assert [episode.error.splitlines()[-1] for episode in episodes] == ["KeyError: '<secret removed>'"] * 2
    assert len(set(keys)) == 2
    assert not any(key in repr(episodes) for key in keys)


def test_the_last_reply_is_the_completion_after_a_sub_agent():
    def agent(task, llm):
        main = client(llm, "first")
        main.ask()
        client(llm, "aside").ask()
        main.say("last").ask()

    (episode,) = play(agent)
    shown = [(message.content, QUOTED in message.extra) for message in episode.messages]
    assert shown == [*((text, False) for text in ["first", "FIRST", "last", "LAST", "aside", "ASIDE"]), ("LAST", True)]
    assert (episode.prompt_messages, episode.restarts) == (1, (4,))


@pytest.mark.parametrize("limit", [{"max_turns": 3}, {"episode_timeout": 0.3}])
def test_running_out_is_no_error_though_the_agent_raises(limit):
    def agent(task, llm):
        talk = client(llm)
        while talk.ask():
            time.sleep(0.1)
            talk.say("more")

    (episode,) = play(agent, **limit)
    assert (episode.outcome, episode.error) == ("max_turns" if "max_turns" in limit else "timeout", None)
    assert RAN_OUT in episode.info
    assert len(episode.messages) == 6 or "max_turns" not in limit


def test_async_agents_share_one_loop_and_run_at_once():
    barrier = asyncio.Barrier(8)

    async def agent(task, llm):
        await barrier.wait()
        return len((await asyncio.to_thread(client(llm).ask)).text)

    assert [episode.reward for episode in play(agent, wanted=rig.blanks(samples=8), turn_timeout=20)] == [2] * 8


def test_256_agents_at_once_lose_no_request():
    barrier = threading.Barrier(256)

    def agent(task, llm):
        barrier.wait()
        body = json.dumps({"model": llm.model, "messages": [{"role": "user", "content": llm.api_key[-9:]}]}).encode()
        request = urllib.request.Request(f"{llm.base_url}/chat/completions", body, {"x-api-key": llm.api_key})
        with urllib.request.urlopen(request) as response:
            return json.load(response)["choices"][0]["message"]["content"] == llm.api_key[-9:].upper()

    assert [e.success for e in play(agent, wanted=rig.blanks(samples=256), max_concurrency=256)] == [True] * 256


def exits(task, llm):
    sys.exit(3)


async def exits_in_a_task(task, llm):
    sys.exit(3)


def spins(task, llm):
    while True:
        pass


async def waits(task, llm):
    await asyncio.Event().wait()


async def blocks_the_loop(task, llm):
    spins(task, llm)


@pytest.mark.parametrize("agent", [exits, exits_in_a_task, spins, blocks_the_loop, waits])
def test_a_function_that_raises_or_hangs_is_an_error_with_its_traceback(agent):
    (episode,) = play(agent, turn_timeout=0.3)
    assert (episode.outcome, episode.reward) == ("error", None)
    assert f"in {agent.__name__}\n" in episode.error
    assert episode.error.splitlines()[-1].startswith("SystemExit: 3" if "exits" in agent.__name__ else "TimeoutError")


@pytest.mark.parametrize("command", ["echo $$ > pid; exec sleep 99", "setsid sleep 99 & echo $! > pid"])
def test_a_function_leaves_no_process(command, home):
    play(lambda task, llm: subprocess.call(command, shell=True), turn_timeout=0.5)
    assert not alive("pid")


def test_a_command_gets_its_row_and_the_gateway_past_any_proxy(write, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, "http://proxy.invalid")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    (episode,) = play(f"{sys.executable} {write('ask.py', ASK)}", wanted=[Episode(Task("t", {"say": "é"}))])
    assert [message.content for message in episode.messages] == ["é", "É", "É!"]
    assert not {"no_proxy", "GRPOCTL_AGENT"} & os.environ.keys()


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("exit 3", "exited with status 3. oops <secret removed>"), ("kill -9 $$", "signal 9"), ("wait", "TimeoutError")],
)
def test_a_command_that_fails_is_an_error_with_its_stderr_and_leaves_no_process(ending, cause, home):
    children = "setsid sleep 99 & echo $! > escaped; env -i sleep 99 & echo $! > unmarked"
    (episode,) = play(f"{children}; echo oops $ANTHROPIC_API_KEY >&2; {ending}", turn_timeout=0.5)
    assert (episode.outcome, episode.reward) == ("error", None)
    assert "oops <secret removed>" in episode.error
    assert cause in episode.error.splitlines()[-1]
    assert not (alive("escaped") or alive("unmarked"))


def test_a_sandbox_that_an_agent_opens_is_closed_with_its_episode(tmp_path, caplog):
    require("bwrap")
    boxes = []

    def agent(task, llm):
        boxes.append(llm.open_sandbox())
        return boxes[-1].run(["sh", "-c", f"test -e {__file__} || echo {client(llm).ask().text}"], 20).output

    (episode,) = play(agent, cache=tmp_path)
    assert episode.messages[-1].content == "HI\n"
    (failed,) = play(lambda task, llm: (agent(task, llm), exits(task, llm)), cache=tmp_path)
    assert "in exits" in failed.error
    assert "failed" not in caplog.text
    for box in boxes:
        with pytest.raises(Exception, match="sandbox"):
            box.run(["true"], 5)


@pytest.mark.parametrize(
    ("value", "graded", "notice"),
    [(3, True, "return it as a string"), ("B", True, "last line"), (3, False, ""), (True, True, ""), ("A", True, "")],
)
def test_a_result_that_is_likely_a_mistake_gets_one_notice(caplog, value, graded, notice):
    play(returning(value), lambda env, messages: Reply("A\nB"), rig.blanks(samples=2), graded)
    notices = [message for message in caplog.messages if "requests set" not in message]
    assert [notice in message for message in notices] == [True] * bool(notice)
