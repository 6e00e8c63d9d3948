import json
import subprocess
import sys
from unittest.mock import Mock

import pytest

HOSTILE = "[bold red]x[/] \x1b[2J \x9b :smile: \r"


def test_a_models_text_stays_text_in_the_terminal(cli, write):
    write("policy.py", f"def reply(messages):\n    return {HOSTILE!r}\n")
    cli("collect", "--policy", "policy.py:reply", "--seeds", "0")
    query = "SELECT json_extract(messages, '$[1].content') FROM episodes LIMIT 1"
    for shown in (cli("show", "run1").stdout, cli("sql", query).stdout):
        assert r"[bold red]x[/] \x1b[2J \x9b :smile: \r" in shown


def test_json_is_alone_on_stdout_even_if_a_users_code_prints(cli, write):
    write("policy.py", "print('hello')\ndef reply(messages):\n    print('thinking')\n    return ''\n")
    result = cli("collect", "--policy", "policy.py:reply", "--seeds", "0", "--json")
    assert {"run", "episodes", "errors", "mean_reward", "ci_low", "ci_high", "success_rate"} <= set(
        json.loads(result.stdout)
    )
    assert "thinking" in result.stderr
    assert "Unknown run" in cli.json("show", "nope", status=2)["error"]


def test_looking_makes_no_home(cli, home):
    assert cli.json("runs") == []
    assert "no runs in" in cli("show", "run1", status=2).stderr
    assert not home.exists()


@pytest.mark.parametrize("command", [["--help"], ["runs"], ["show", "run1"]])
def test_quick_commands_import_nothing_heavy(cli, command):
    cli("collect", "--policy", "expert", "--seeds", "0")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "grpoctl", *command], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "numpy", "pandas", "grpoctl.core.settings", "sqlite_utils", "matplotlib"}


def test_the_demo_ends_with_a_table_and_a_plot_and_ignores_a_local_config(cli, tiny_model, write):
    write("grpoctl.toml", "env.name = 'prompts'")
    small = ["--set", "eval.test_tasks=2", "--set", "eval.val_tasks=2", "--set", "rollout.max_new_tokens=2"]
    result = cli("demo", "--model", tiny_model, "--steps", 1, *small)
    assert all(part in result.stdout for part in ("held-out test", "success", "Verdict: unclear", "reward.png"))
    assert all(part in result.stderr for part in ("reward 0.000", "signal 0/4", "tokens/s", "left", "learnt nothing"))


@pytest.mark.parametrize(
    ("command", "work"),
    [("doctor --self-test", "phases.upkeep.self_test.runner.self_test"), ("serve", "api.serving.choose")],
)
def test_an_interruption_outside_a_run_says_nothing_of_episodes_or_resuming(cli, monkeypatch, command, work):
    monkeypatch.setattr(f"grpoctl.{work}", Mock(side_effect=KeyboardInterrupt))
    assert cli(*command.split(), status=130).stderr == "Interrupted.\n"
