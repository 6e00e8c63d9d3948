"""The real `openenv` pins libraries that we also use, so its server runs in the Python that OPENENV_PYTHON names."""

import json
import os
import signal
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
from grpoctl.envs.openenv.text import action_of
from websockets.sync.client import connect

from grpoctl import Message

FOLLOWER = """
    def play(messages):
        hint = messages[-1]["content"]
        return '{"guess": "%s"}' % hint[-1] if "try" in hint else "?"
"""


@pytest.fixture(scope="module")
def server():
    if not (python := os.environ.get("OPENENV_PYTHON")):
        pytest.skip("OPENENV_PYTHON does not name a Python that has openenv")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen(
            [python, Path(__file__).with_name("guessing_server.py"), str(listener.fileno())],
            pass_fds=[listener.fileno()],
            env=os.environ | {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"},
            start_new_session=True,
        )
    try:
        urllib.request.urlopen(f"{url}/one/health", timeout=300).close()
        yield url
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def collect(cli, write, server):
    def collect(*options, path="many", policy=FOLLOWER, seeds="0:1", status=0, **arguments):
        given = [f"--env-arg={key}={value}" for key, value in {"url": f"{server}/{path}", **arguments}.items()]
        script = ["--policy", write("policy.py", policy) + ":play", "--num-generations", 1, "--seeds", seeds]
        cli("collect", "--env", "openenv", *given, *script, *options, status=status)
        return cli.json("sql", "select * from episodes order by task_id")

    return collect


def contents(row):
    messages = json.loads(row["messages"]) if isinstance(row["messages"], str) else row["messages"]
    return [message["content"] for message in messages]


@pytest.mark.parametrize("path", ["many", "one"])
def test_every_episode_keeps_its_own_state_and_none_fails_for_waiting(collect, path):
    rows = collect("--set", "rollout.retries=0", path=path, seeds="0:10", instructions="Find it.")
    assert [(row["outcome"], row["reward"]) for row in rows] == [("finished", 1)] * 10
    assert [contents(row)[3] for row in rows] == [f"hint: try {digit}" for digit in range(10)]
    rules, first = contents(rows[0])[:2]
    assert rules.startswith("Find it.") and "A digit." in rules and "Where the digit lies." in rules
    assert first == "hint: 0 to 9" and "metadata" not in rules


def test_an_action_that_the_server_refuses_is_the_policys_mistake(collect):
    [row] = collect("--max-turns", 2, policy="def play(messages): return 'x' * 41", invalid_reward=-0.25)
    assert (row["outcome"], row["reward"]) == ("max_turns", -0.5)
    assert contents(row)[3].startswith("Invalid action: guess:")


@pytest.mark.parametrize(("bar", "rate"), [(1, 1), (2, 0)])
def test_success_is_a_high_enough_reward(collect, cli, bar, rate):
    collect(success_reward=bar)
    assert cli.json("sql", "select value from metrics where name = 'success'") == [{"value": rate}]


@pytest.mark.parametrize(("retries", "outcome", "reward"), [(0, "error", None), (1, "finished", 1)])
def test_a_server_that_dies_in_mid_episode_gives_an_error_and_a_retry(collect, tmp_path, retries, outcome, reward):
    (deaths := tmp_path / "deaths").mkdir()
    (deaths / "once").touch()
    reset = json.dumps({"deaths": str(deaths)})
    [row] = collect("--set", f"rollout.retries={retries}", path="one", status=1 - retries, reset=reset)
    assert (row["outcome"], row["reward"], list(deaths.iterdir())) == (outcome, reward, [])
    assert retries or "hung up during step" in row["error"]


@pytest.mark.parametrize(
    ("fault", "timeout", "words"), [("raise", 60, "the game broke"), ("hang", 0.5, "within 0.5 s")]
)
def test_a_failing_server_is_not_a_score(collect, fault, timeout, words):
    [row] = collect("--set", "rollout.retries=0", status=1, timeout=timeout, reset=json.dumps({"fault": fault}))
    assert (row["outcome"], row["reward"]) == ("error", None) and words in row["error"]


def test_a_server_that_someone_else_fills_is_given_up_on(collect, server):
    with connect(f"ws{server.removeprefix('http')}/one/ws") as other:
        other.send(json.dumps({"type": "reset", "data": {"seed": 0}}))
        assert json.loads(other.recv())["type"] == "observation"
        rows = collect(path="one", seeds="0:3", patience=0.2, status=1)
    assert ["CAPACITY_REACHED" in row["error"] for row in rows] == [True] * 3


def test_a_server_that_ignores_the_seed_is_pointed_out(cli, server):
    arguments = ["--env-arg", f"url={server}/many", "--env-arg", 'reset={"fault": "unseeded"}']
    result = cli("collect", "--env", "openenv", *arguments, "--policy", "noop", "--seeds", "0:1")
    assert "two different starts" in result.output


def test_a_model_collects_and_trains_on_a_single_connection(cli, server, tiny_model):
    options = ["--env", "openenv", "--env-arg", f"url={server}/one", "--model", tiny_model, "--num-generations", 3]
    options += ["--max-turns", 2, "--max-new-tokens", 4]
    collected = cli.json("collect", *options, "--seeds", "0:1")
    assert (collected["episodes"], collected["errors"]) == (3, 0)
    sizes = ["--steps", 1, "--groups-per-step", 2, "--set", "eval.val_tasks=1", "--set", "eval.test_tasks=1"]
    cli("train", *options, *sizes)
    assert cli.json("sql", "select value from metrics where name = 'grad_norm'")[0]["value"] > 0
    assert not cli.json("sql", "select 1 from episodes where outcome = 'error'")


def test_a_missing_or_silent_server_is_a_usage_error(cli):
    command = ["collect", "--env", "openenv", "--policy", "noop"]
    assert "url=http://HOST:PORT" in cli(*command, status=2).output
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"url=http://127.0.0.1:{unheard.getsockname()[1]}"
        assert "No OpenEnv server answers" in cli(*command, "--env-arg", url, status=2).output


@pytest.mark.parametrize(
    ("types", "reply", "action"),
    [
        ({"a": "string"}, "7", {"a": "7"}),
        ({"a": "string"}, "print({})", {"a": "print({})"}),
        ({"a": "integer"}, "<think>{}</think> 7", {"a": 7}),
        ({"a": "integer"}, "", None),
        ({"a": "number", "b": "number"}, 'So:\n```json\n{"a": 1, "b": 2, "metadata": {}}\n```', {"a": 1, "b": 2}),
        ({"a": "number", "b": "number"}, '{"a": NaN, "b": 2}', None),
        ({"a": "number", "b": "number"}, "7", None),
    ],
)
def test_a_reply_becomes_an_action(types, reply, action):
    schema = {"properties": {name: {"type": kind} for name, kind in types.items()}, "required": list(types)}
    assert action_of(Message("assistant", reply).text, schema) == action
