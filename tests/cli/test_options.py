import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PLAY = ["collect", "--policy", "expert", "--seeds", 0]


def test_the_version_is_the_projects(cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert cli("--version").stdout == f"grpoctl {project['version']}\n"


def test_help_shows_no_type_beside_a_flag_and_no_option_that_is_always_refused(cli):
    pages = {command: cli(*command.split(), "--help").stdout for command in ("", "train", "collect", "show")}
    assert not any("bool" in page for page in pages.values())
    assert "--policy " in pages["collect"] and " --policy " not in pages["train"]
    assert "sft --from-run" in cli("train", "--policy", "expert", status=2).stderr


def test_a_shell_completes_options():
    asked = {"_GRPOCTL_COMPLETE": "complete_bash", "COMP_WORDS": "grpoctl train --lo", "COMP_CWORD": "2"}
    done = subprocess.run([sys.executable, "-m", "grpoctl"], env=os.environ | asked, capture_output=True, text=True)
    assert set(done.stdout.split()) == {"--load-in-4bit", "--loader", "--lora-rank"}


def test_a_second_file_of_examples_is_refused(cli, home):
    assert "--data was given 2 times" in cli("sft", "--data", "a", "--data=b", status=2).stderr
    assert not home.exists()


@pytest.mark.parametrize(
    "twice",
    [
        ["--num-generations", 5, "--num-generations", 2],
        ["--set", "rollout.num_generations=5", "--set", "rollout.num_generations=2"],
        ["--num-generations", 2, "--set", "rollout.num_generations=5"],
    ],
)
def test_of_another_option_the_last_counts_with_a_notice(cli, twice):
    result = cli(*PLAY, *twice, "--json")
    assert '"episodes": 2' in result.stdout and "The last one counts" in result.stderr


def test_repeatable_options_get_no_notice(cli):
    assert "Warning" not in cli(*PLAY, "--reward", "length", "--reward", "repetition").stderr


@pytest.mark.parametrize("flag", ["--num-generations", "--groups-per-step", "--max-concurrency", "--lora-rank"])
def test_a_size_that_no_one_could_mean_is_refused(cli, flag):
    assert "less than or equal to 65536" in cli("train", flag, 10**9, status=2).stderr
    assert cli.json("runs") == []


def test_a_typed_line_break_is_one_and_any_reward_gets_the_answer_by_that_name(cli, write):
    write("a.csv", "Question,Answer\nWhich?,B\n")
    write(
        "my.py",
        """
        def play(messages):
            assert messages[0]["content"] == "One.\\nTwo, x \\\\neq y."
            return "B\\nmore"

        def right(completions, **columns):
            return [float(c == a) for c, a in zip(completions, columns["answer"])]
        """,
    )
    texts = ["--system", r"One.\nTwo, x \neq y.", "--stop", r"\n"]
    result = cli.json("collect", "--data", "a.csv", "--policy", "my.py:play", "--reward", "my.py:right", *texts)
    assert result["mean_reward"] == 1
