"""Runs with `--agent` and `--agent-command`, from the options to the registry."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from agent.agent_rig import alive
from agent.test_agent_faults import ASK
from gateway_clients import Chat
from pages import blocks
from phases.test_judge import attempts
from phases.test_resume import adapter, assert_same_adapter, record
from rollout.test_tool_calls import chat_for
from tool_model import MIN_P

import grpoctl
from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home
from grpoctl.session.data.warm_start_tokens import with_tokens

AGENT = """
import os
from concurrent.futures import ThreadPoolExecutor
from gateway_clients import Chat
from tool_model import PICK

episodes = 0

def pick(client):
    calls = client.ask().calls
    client.answer([(call, "1") for call in calls])
    return sum(call.arguments.get("n") in (5, 6, 7, 8, 9) for call in calls)

def play(task, llm):
    global episodes
    if (episodes := episodes + 1) == int(os.environ.get("DIE_AT", 0)):
        os.kill(os.getpid(), 9)
    main, aside = (Chat(llm.anthropic_base_url, llm.api_key, tools=[PICK]) for _ in range(2))
    score = pick(main.say(f"Pick {task['item']}."))
    return score + pick(aside.say("Pick.")) / 2 + pick(main)
"""
SHOUT = "def shout(messages):\n    return messages[-1]['content'].upper()\n"


@pytest.fixture
def rows(write):
    return write("rows.jsonl", "".join(json.dumps({"item": n, "say": f"word {n}"}) + "\n" for n in range(20)))


@pytest.fixture
def shout(write):
    return write("shout.py", SHOUT) + ":shout"


def ask(llm, text):
    return Chat(llm.anthropic_base_url, llm.api_key).say(text).ask().text


def column(name, run="run1"):
    return [row[name] for row in grpoctl.sql(f"SELECT {name} FROM episodes WHERE run = '{run}' ORDER BY sample")]


def test_a_killed_run_resumes_to_the_unbroken_ones_episodes_and_adapter(cli, home, write, rows, tool_model):
    options = ["train", "--model", tool_model, "--agent", write("mine.py", AGENT) + ":play", "--data", rows]
    options += ["--steps", 2, "--groups-per-step", 1, "--num-generations", 4, "--learning-rate", 0.002, "--holdout", 0]
    options += ["--max-concurrency", 2, "--set", f"rollout.min_p={MIN_P}", "--set", "checkpoint.save_steps=1"]
    cli(*options)
    variables = os.environ | {"DIE_AT": "8", "PYTHONPATH": str(Path(__file__).parents[1])}
    killed = subprocess.run([sys.executable, "-m", "grpoctl", *map(str, options)], env=variables, capture_output=True)
    assert killed.returncode == -9, killed.stderr.decode()
    assert 4 < len(column("sample", "run2")) < 8

    write("mine.py", AGENT + "# edited\n")
    assert "the agent's code changed" in cli("resume", "run2", status=2).output
    write("mine.py", AGENT)
    cli("resume", "run2")
    assert record(cli, "run2") == record(cli, "run1")
    assert_same_adapter(adapter(home, 2), adapter(home, 2, "run2"))
    assert max(value for _, value in grpoctl.show("run1")["metrics"]["sampler_gap"]) < 1e-5

    child = cli.json("eval", "--adapter", "run1", "--data", rows, "--seeds", "0:2")  # It inherits the agent.
    assert (child["episodes"], child["errors"]) == (2, 0)


def test_a_kill_of_grpoctl_leaves_none_of_an_agents_processes(home, rows, shout):
    command = "setsid sleep 99 & echo $! > started; mv started pid; wait"
    options = ["--agent-command", command, "--data", rows, "--policy", shout, "--reward", "length"]
    options += ["--reward-arg", "length.max_length=3", "--max-concurrency", "1"]
    with subprocess.Popen([sys.executable, "-m", "grpoctl", "collect", *options]) as run:
        while not Path("pid").exists() and run.poll() is None:
            time.sleep(0.05)
        run.kill()
    assert not alive("pid")


def test_a_commands_run_is_graded_shown_rescored_and_learnt_from(
    cli, home, write, rows, shout, tiny_model, monkeypatch
):
    write(
        "judge.py",
        "def loud(completion, say):\n    return completion == say.upper() + '!'\ndef no(completion): return 0",
    )
    command = f"{sys.executable} {write('ask.py', ASK)}"
    options = ["--data", rows, "--policy", shout, "--reward", "judge.py:loud", "--num-generations", 1, "--seeds", "0:3"]
    assert cli.json("collect", "--agent-command", command, *options)["mean_reward"] == 1
    assert "assistant (quoted by the agent)\n  WORD 0!" in cli("show", "run1", "--episodes", 3).output
    assert cli.json("rescore", "run1", "--reward", "judge.py:no")["mean_reward"] == 0

    cli("collect", "--agent-command", f"{command} --other", *options)
    assert "env.agent_command" in cli("compare", "run1", "run3", status=2).output

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    learnt = cli.json("sft", "--from-run", "run1", "--model", tiny_model, "--steps", 1, "--holdout", 0)
    assert learnt["steps"] == 1
    with open_home() as opened:
        turns = with_tokens(EpisodeStore(opened, "run1").read()[0], chat := chat_for("plain")).turns
    assert [chat.text(turn.reply_ids) for turn in turns] == ["WORD 0"]  # Not the line that the command printed.
    assert cli.json("eval", "--adapter", "run1", "--policy", "../" + shout, "--seeds", "0:1")["mean_reward"] == 1
    assert not any(b"grpoctl-" in path.read_bytes() for path in home.glob("registry.db*"))


def test_the_guides_agent_trains_beside_a_teacher_and_is_reported(cli, write, tiny_model):
    write("my.py", blocks("docs/agents.md", "python")[0] + "def teach(messages): return '42' * (len(messages) > 1)")
    write("my.jsonl", "".join(json.dumps({"question": f"{n}?", "answer": "42"}) + "\n" for n in range(3)))
    sizes = ["--steps", 1, "--groups-per-step", 1, "--num-generations", 2, "--max-new-tokens", 3]
    cli(
        "train",
        "--agent",
        "my.py:solve",
        "--data",
        "my.jsonl",
        "--model",
        tiny_model,
        "--teacher",
        "my.py:teach",
        *sizes,
    )
    assert dict(grpoctl.show("run1")["metrics"]["teacher/loss"])[1] > 0
    cli("report", "run1", "--out", "report.html")
    assert "That is wrong" in Path("report.html").read_text()


def test_an_endpoint_plays_behind_the_gateway_and_a_judge_sees_the_answer(home, rows, server):
    def answer(body):
        if body["messages"][-1]["content"] == "hi":
            return "4"
        scores = [
            {"id": a["id"], "explanation": "", "score": float(a["messages"][-1]["content"])} for a in attempts(body)
        ]
        return json.dumps({"scores": scores})

    server.answer = answer
    options = {"data": rows, "policy": "openai:wise", "judge": "wise", "seeds": "0:1", "num_generations": 2}
    assert grpoctl.collect(agent=lambda task, llm: "0." + ask(llm, "hi"), **options)["mean_reward"] == 0.4


def runs_on(llm):
    while ask(llm, "again"):
        pass


@pytest.mark.parametrize(
    ("returned", "options", "rewards"),
    [
        ([3, 2], {"success": "reward>=2"}, [3, 2, 2]),
        ([3, 2], {"reward": lambda completion: len(completion)}, [5, 4, 5]),
        ([3, -9], {"reward": lambda completion: len(completion)}, [5, -7, -4]),
        ([3, 2], {"reward": lambda completion: None if completion == "AGAIN" else 1}, [4, 3, 3]),
        ([], {}, [None] * 3),
    ],
)
def test_running_on_never_pays(home, rows, shout, returned, options, rewards):
    left = list(returned)

    def agent(task, llm):
        return (ask(llm, "hi"), left.pop(0))[1] if left else runs_on(llm)

    sizes = {"num_generations": 3, "max_concurrency": 1, "max_turns": 2, "seeds": "0:1"}
    with pytest.warns(UserWarning, match="an agent opened") if returned else pytest.raises(grpoctl.RunError):
        grpoctl.collect(agent=agent, data=rows, policy=shout, **sizes, **options)
    assert (column("reward"), column("outcome")[2]) == (rewards, "max_turns")
    if "success" in options:
        assert column("success") == [1, 1, 0]
        grpoctl.rescore("run1", agent=agent, success="reward>=1")
        assert (column("reward", "run2"), column("success", "run2")) == (rewards, [1, 1, 0])


@pytest.mark.parametrize(
    ("row", "options", "added"),
    [
        ({"Question": "Why?", "context": "So.", "gold": 7}, {"answer": "gold"}, {"answer": 7}),
        ({"messages": [{"role": "user", "content": "Why?"}]}, {}, {"prompt": [{"role": "user", "content": "Why?"}]}),
        ({"a": 1}, {"prompt": "Is it {a}?"}, {"prompt": "Is it 1?"}),
    ],
)
def test_an_agent_gets_its_row_whole(home, shout, row, options, added):
    seen = []
    grpoctl.collect(
        agent=lambda task, llm: seen.append(task) or len(ask(llm, "hi")),
        data=[row],
        policy=shout,
        num_generations=1,
        **options,
    )
    assert seen == [row | added]


def test_check_plays_an_agent_and_its_splits_hold(cli, write, rows, tiny_model):
    Path(rows).write_text(Path(rows).read_text() * 2)
    write("a.py", "from agent.test_agent_runs import ask\ndef f(task, llm): return ask(llm, task['say']) == 'yes'")
    report = cli.json("check", "--agent", "a.py:f", "--data", rows, "--model", tiny_model, "--tasks", 1)
    assert report["passed"]
    assert "word" in report["prompt"]
    assert sum(report["tasks"].values()) == 40
    assert all(count and count % 2 == 0 for count in report["tasks"].values())


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--agent", "a.py:f", "--env", "extract"], "Drop --env"),
        (["--agent", "a.py:f", "--agent-command", "true"], "not both"),
        (["--agent", "a.py:f", "--ray", "local"], "Drop --ray"),
        (["--agent", "a.py:f", "--tool", "a.py:g"], "--tool"),
        (["--agent", "a.py:f", "--env-arg", "k=1"], "--env-arg"),
        (["--agent", "a.py:g"], "function(task, llm)"),
        (["--agent", "absent.py:f"], "absent.py"),
        (["--env", "agent"], "--agent FILE.py:FUNCTION"),
        (["--agent-command", "true"], "Add --reward"),
        (["--agent-command", "no-such-program --x"], "no program no-such-program"),
    ],
)
def test_mistakes_are_refused_by_name(cli, write, rows, options, said):
    write("a.py", "def f(task, llm): pass\ndef g(task): pass")
    assert said in cli("collect", "--data", rows, "--policy", "noop", *options, status=2).output
