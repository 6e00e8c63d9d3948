import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tiny import tokenizer

import grpoctl
from grpoctl.cli.curve import reward_curve
from grpoctl.core.episode import Episode, Turn
from grpoctl.core.task import Task
from grpoctl.display.console import out, plain
from grpoctl.phases.inspection import following
from grpoctl.registry.home import open_home
from grpoctl.registry.metrics import record_metrics
from grpoctl.registry.runs import create_run, get_run, update_run
from grpoctl.session.tokens import NEW_CONTEXT, marked_tokens

HOSTILE = "[bold red]x[/] \x1b]0;title\x07 \x1b[2J \u202e"
ESCAPED = r"[bold red]x[/] \x1b]0;title\x07 \x1b[2J \u202e"
NUMBERS = f"""
    from grpoctl import Env, Message, Step, Task

    class Numbers(Env):
        def tasks(self, split):
            return [Task(f"t{{n}}", seed=n) for n in (2, 0, 4, 3, 1)]

        def reset(self, task):
            self.n = task.seed
            return [Message("user", f"Größe {{self.n}}: 100%" + {HOSTILE!r})]

        def step(self, reply):
            if self.n == 3:
                raise ValueError("kaput " + {HOSTILE!r})
            return Step(reward=self.n, done=True, parts={{{HOSTILE!r}: 1}}, info={{"note": {HOSTILE!r}}})
"""


@pytest.fixture
def numbers(write):
    return ["collect", "--env", write("env.py", NUMBERS) + ":Numbers", "--num-generations", 1]


@pytest.mark.parametrize(
    ("options", "tasks"),
    [
        ([], "2 0 4 3 1"),
        (["--best"], "4 2 1 0"),
        (["--worst", "--step", 0], "0 1 2 4"),
        (["--errors"], "3"),
        (["--task", "t4", "--worst"], "4"),
        (["--search", "GRÖSSE 1"], "1"),
        (["--search", "KAPUT"], "3"),
        (["--search", "1%0"], ""),
        (["--search", "role"], ""),
        (["--step", 1], ""),
    ],
)
def test_filters(cli, numbers, options, tasks):
    cli(*numbers, "--policy", "noop")
    shown = cli.json("show", "run1", "--episodes", 9, *options)["episodes"]
    assert [episode["task_id"][1:] for episode in shown] == tasks.split()
    assert ("No episode matches" in cli("show", "run1", *options).stdout) == (not tasks)


def test_filters_that_cannot_be_met_are_refused(cli, numbers):
    cli(*numbers, "--policy", "noop")
    assert "Give one of them" in cli("show", "run1", "--best", "--worst", status=2).stderr
    assert "Did you mean 'val'" in cli("show", "run1", "--split", "valid", status=2).stderr


@pytest.mark.parametrize("options", [[], ["--tokens"]])
def test_hostile_text_stays_text_on_a_real_terminal(cli, numbers, tiny_model, monkeypatch, options):
    cli(*numbers, "--model", tiny_model, "--max-new-tokens", 2)
    monkeypatch.setattr(out, "_force_terminal", True)
    shown = cli("show", "run1", "--episodes", 5, *options).stdout
    assert shown.count(ESCAPED) >= 5 + 4 + 4 + 1  # Prompts, parts, notes and the error.
    assert not any(code in shown for code in ("\x1b]", "\x07", "\x1b[2J", "\u202e"))


def test_tokens_mark_the_replies_and_nothing_else(cli, letters):
    cli("collect", *letters, "--seeds", "7", "--num-generations", 1, "--set", "rollout.ignore_eos=true")
    (episode,) = cli.json("show", "run1", "--tokens")["episodes"]
    assert [span["trained"] for span in episode["tokens"]] == [False, True]
    assert episode["tokens"][0]["text"] == "<|im_start|>user\nSay 7.<|im_end|>\n<|im_start|>assistant\n"
    assert [span["text"] for span in episode["tokens"][1::2]] == [m["content"] for m in episode["messages"][1::2]]
    assert "assistant\n⟦" in cli("show", "run1", "--tokens").stdout


def test_each_turn_and_each_context_is_marked_apart(cli, letters):
    cli("collect", *letters, "--seeds", "0", "--num-generations", 1)
    hello, hi, yes = (tuple(tokenizer().encode(text)) for text in ("hello", "hi", "yes"))
    turns = (Turn(hello, hi, ()), Turn(hello, yes, ()), Turn(yes, hi, (), restart=True))
    with open_home() as home:
        spans, none = marked_tokens(get_run(home, "run1"), [Episode(Task("a"), turns=turns), Episode(Task("b"))])
    assert [span["text"] for span in spans] == ["hello", "hi", "hello", "yes", NEW_CONTEXT, "yes", "hi"]
    assert [place for place, span in enumerate(spans) if span["trained"]] == [1, 3, 6] and none is None


def test_without_a_tokenizer_or_tokens_the_messages_are_shown(cli, letters):
    cli("collect", *letters, "--seeds", "0")
    with open_home() as home:
        settings = cli.json("show", "run1")["settings"]
        update_run(home, "run1", settings=settings | {"model": settings["model"] | {"name": str(Path.cwd() / "gone")}})
    cli("collect", "--policy", "noop", "--seeds", "0")
    assert "cannot be shown" in cli("show", "run1", "--tokens").stderr
    assert all("no tokens to show" in cli("show", run, "--tokens").stdout for run in ("run1", "run2"))


def test_the_curve_puts_each_point_at_its_step_and_height():
    lines = reward_curve({"reward": [(1, 0.0), (30, 0.3), (59, float("inf"))], "val/reward": [(0, 0.1), (59, 0.7)]})
    rows = [line.partition("|")[2] for line in lines[1:9]]
    marks = {
        (column, 7 - row, mark) for row, text in enumerate(rows) for column, mark in enumerate(text) if mark != " "
    }
    assert marks == {(1, 0, "*"), (30, 3, "*"), (0, 1, "o"), (59, 7, "o")}
    assert (lines[1].split()[0], lines[8].split()[0], lines[-1].split()) == ("0.7", "0", ["0", "59"])
    assert reward_curve({"reward": [(0, 1.0)]}) == []
    assert "".join(reward_curve({"reward": [(step, 1.0) for step in range(1000)]})[1:]).count("*") == 60


def test_follow_tells_each_new_step_and_validation_once(home, monkeypatch):
    events = []
    with (
        open_home(create=True) as opened,
        create_run(opened, "live", kind="train", settings={"train": {"steps": 3}}, provenance={}),
    ):
        record_metrics(opened, "live", 1, {"loss": 1})
        happenings = [
            lambda: record_metrics(opened, "live", 2, {"loss": 2}),
            lambda: None,
            lambda: record_metrics(opened, "live", 2, {"val/reward": 2}),
            lambda: (record_metrics(opened, "live", 3, {"loss": 3}), update_run(opened, "live", status="done")),
        ]
        monkeypatch.setattr(following.time, "sleep", lambda _: happenings.pop(0)())
        following.follow_run(opened, "live", events.append)
    told = [(event.stage, event.done) for event in events if event.metrics]
    assert told == [("Training", 2), ("Validation", 2), ("Training", 3)]


def test_follow_ends_when_the_run_is_killed(cli, write, monkeypatch):
    write("slow.py", "import time\ndef reply(messages):\n    open('waiting', 'w').close()\n    time.sleep(600)\n")
    with subprocess.Popen([sys.executable, "-m", "grpoctl", "collect", "--policy", "slow.py:reply"]) as process:
        try:
            while not Path("waiting").exists():
                assert process.poll() is None
                time.sleep(0.05)
            monkeypatch.setattr(following, "POLL_SECONDS", 0.01)
            monkeypatch.setattr(following.log, "info", lambda _: process.kill())
            assert grpoctl.show("run1")["status"] == "running"
            assert json.loads(cli("show", "run1", "--follow", "--json").stdout)["status"] == "interrupted"
        finally:
            process.kill()


def test_the_diagnosis_is_printed_with_its_evidence_and_cure(cli, numbers):
    cli(*numbers, "--policy", "noop", "--num-generations", 8)
    findings, shown = cli.json("show", "run1")["findings"], cli("show", "run1").stdout
    texts = [finding[key] for finding in findings for key in ("name", "evidence", "cure")]
    assert texts and all(plain(text).plain in shown for text in texts)
