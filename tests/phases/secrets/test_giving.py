"""A secret reaches the code that needs it, however it is given, and again after the process has ended."""

import functools
import json
import re
from pathlib import Path

import pytest

import grpoctl
from grpoctl.inputs.code.fingerprints import Fingerprint

GATE = """
    from pathlib import Path
    from grpoctl import Env, Message, Step, Task

    def check(key):
        if key != Path("valid").read_text():
            raise PermissionError(f"{key} is not valid")

    class Gate(Env):
        def __init__(self, api_key, level=1):
            self.key = api_key

        def tasks(self, split):
            return [Task(f"{split}{n}", {"n": n, "url": f"/{n}/{self.key}"}) for n in range(2)]

        def reset(self, task):
            check(self.key)
            return [Message("user", f"Knock {task.id}.")]

        def step(self, reply):
            return Step(done=True)

        def expert(self):
            return "Knock."

    def score(completion, token):
        check(token)
        return sum(map(ord, completion)) % 10 / 10
"""
OLD, NEW = "made-up-key-0001", "made-up-key-0002"
SIZES = ["--num-generations", 2, "--set", "rollout.retries=0"]


@pytest.fixture
def gate(write):
    """`gate(key)` gives the options of a run with that key. Only the one in the file `valid` works."""
    write("gate.py", GATE)
    write("valid", OLD)
    code = ["--env", "gate.py:Gate", "--reward", "gate.py:score", *SIZES]
    return lambda key: [*code, "--env-arg", f"api_key={key}", "--reward-arg", f"score.token={key}"]


def test_a_variable_is_stored_by_its_name_and_read_each_time(cli, gate, write, monkeypatch):
    options = ["collect", "--policy", "expert", *gate("env:GATE")]
    assert "export GATE=" in cli(*options, status=2).stderr and cli.json("runs") == []
    monkeypatch.setenv("GATE", NEW)
    assert "does not store" not in cli(*options, status=1).stderr
    assert cli.json("show", "run1")["settings"]["env"]["args"] == {"api_key": "env:GATE"}
    monkeypatch.delenv("GATE")
    assert "export GATE=" in cli("resume", "run1", status=2).stderr
    monkeypatch.setenv("GATE", OLD)
    assert cli.json("resume", "run1")["errors"] == 0
    given = {"env_arg": {"api_key": "env:GATE"}, "reward_arg": {"score.token": "env:GATE"}}
    assert grpoctl.collect(env="gate.py:Gate", reward="gate.py:score", policy="expert", **given)["errors"] == 0


def test_the_note_on_a_literal_secret_works_for_every_command_that_inherits_it(
    cli, gate, write, tiny_model, forget, monkeypatch
):
    sizes = ["--model", tiny_model, "--steps", 1, "--groups-per-step", 2, "--max-new-tokens", 3]
    variables = re.findall(r"export (\w+)=\.\.\.", cli("train", *gate(OLD), *sizes).stderr)
    assert variables == ["GRPOCTL_ENV_API_KEY", "GRPOCTL_REWARD_SCORE_TOKEN"]
    assert cli.json("eval", "run1", "--split", "val")["errors"] == 0
    forget()
    write("valid", NEW)
    commands = [["resume", "run1", "--steps", 2], ["eval", "run1"], ["compare", "run2", "run1@0"], ["rescore", "run1"]]
    for command in commands:
        needed = variables[command[0] == "rescore" :]  # That plays nothing.
        assert f"export {'=... '.join(needed)}=..." in cli(*command, status=2).stderr
    assert [run["status"] for run in cli.json("runs")] == ["done", "done"]
    for variable in variables:
        monkeypatch.setenv(variable, NEW)
    for command in commands:
        cli(*command)
    assert cli.json("sql", "SELECT error FROM episodes WHERE error NOTNULL") == []


def test_a_resume_takes_another_secret_and_no_other_argument(cli, gate, forget, monkeypatch):
    cli("collect", "--policy", "expert", *gate(NEW), "--env-arg", "level=1", status=1)
    forget()
    monkeypatch.setenv("GATE", OLD)
    again = ["resume", "run1", "--env-arg", f"api_key={OLD}", "--reward-arg", "score.token=env:GATE"]
    assert "cannot change env.args.level" in cli(*again, "--env-arg", "level=2", status=2).stderr
    assert cli.json(*again, "--env-arg", "level=1")["errors"] == 0
    settings = cli.json("show", "run1")["settings"]
    assert OLD not in json.dumps(settings) and settings["reward"]["args"] == {"score": {"token": "env:GATE"}}


def test_each_run_of_a_process_keeps_its_own_secret(cli, gate, write):
    cli("collect", "--policy", "expert", *gate(NEW), status=1)
    cli("collect", "--policy", "expert", *gate(OLD))
    write("valid", NEW)
    assert cli.json("resume", "run1")["errors"] == 0


def test_runs_that_differ_only_in_a_secret_were_played_alike(cli, gate, write, monkeypatch):
    cli("collect", "--policy", "expert", *gate(OLD))
    monkeypatch.setenv("GATE", Path(write("valid", NEW)).read_text())
    cli("collect", "--policy", "noop", *gate("env:GATE"))
    assert cli.json("compare", "run1", "run2")["differences"] is None


def test_a_secret_bound_to_a_function_is_no_part_of_its_code():
    def code(**bound):
        return Fingerprint(functools.partial(dict, **bound), mutable=True).code

    assert code(api_key=OLD, level=1) == code(api_key=NEW, level=1) != code(api_key=NEW, level=2)


def test_grading_sees_what_the_policy_saw_and_a_common_word_stays(cli, write):
    write("echo.py", "def say(messages):\n    return messages[0]['content']\n")
    write(
        "said.py",
        "def score(completion, password, token):\n    return (password in completion) + (token in completion)",
    )
    write("a.txt", f"Say swordfish and {OLD}\n")
    arguments = ["--reward-arg", "score.password=swordfish", "--reward-arg", f"score.token={OLD}"]
    cli("collect", "--data", "a.txt", "--policy", "echo.py:say", "--reward", "said.py:score", *arguments)
    (episode,) = cli.json("show", "run1")["episodes"]
    assert (episode["reward"], episode["messages"][1]["content"]) == (2, "Say swordfish and <secret removed>")
