import asyncio
import signal
from contextlib import nullcontext

import pytest
from typer.testing import CliRunner

from grpoctl.cli import app
from grpoctl.core.messages import Message
from grpoctl.phases.serving.talk import Talk
from grpoctl.rollout.gateway.request import ChatReply, Delta


def chat(typed, *arguments, status=0):
    result = CliRunner().invoke(app, ["chat", *map(str, arguments)], input=typed, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture
def scripted(monkeypatch):
    """Two policies that think, and then say their name and the conversation so far."""

    def talk(name):
        async def respond(request):
            yield Delta("Hm.", thinking=True)
            yield Delta(name)
            yield ChatReply(f"{name}({'|'.join(message.content for message in request.messages)})", "Hm.")

        return Talk(name, respond)

    monkeypatch.setattr(
        "grpoctl.api.serving.talking", lambda _, against: nullcontext([*map(talk, "AB" if against else "A")])
    )


def test_each_policy_has_its_own_history_until_it_is_cleared(scripted):
    result = chat("x\r\n\ny\n/clear\nz", "--against", "B")
    assert result.stdout.split()[1::2] == ["A(x)", "B(x)", "A(x|A(x)|y)", "B(x|B(x)|y)", "A(z)", "B(z)"]
    assert result.stdout.split()[::2] == ["A:", "B:"] * 3
    assert result.stderr.count("Hm.") == 6


def test_what_a_model_writes_stays_text(scripted):
    assert chat("[red]a\tb\x1b[2J\x07:smile:").stdout == "A([red]a\tb\\x1b[2J\\x07:smile:)\n"


def test_ctrl_c_ends_a_reply_and_the_history_keeps_what_was_shown(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    async def respond(_):
        yield Delta("Once")
        signal.raise_signal(signal.SIGINT)
        await asyncio.Event().wait()

    talk = Talk("A", respond)
    assert talk.answer("A story?", 0, lambda _: None) is None
    assert talk.history == [Message("user", "A story?"), Message("assistant", "Once")]


def test_a_run_differs_from_its_start_which_is_the_base(cli, letters, tiny_model):
    large_step = ["--steps", 1, "--learning-rate", 0.05, "--set", "train.guard=false"]
    cli("train", *letters, "--name", "tuned", *large_step, "--holdout", 0)
    base = chat("Hi\n", "--model", tiny_model, "--seed", 3, "--max-new-tokens", 6).stdout
    tuned, start = (
        chat("Hi\n", "--against", "tuned@0", "--seed", 3).stdout.removeprefix("tuned@1:\n").split("tuned@0:\n")
    )
    assert tuned != start == base


def test_an_overflow_is_said_and_the_chat_goes_on(home, tiny_model):
    options = ["--model", tiny_model, "--seed", 3, "--set", "rollout.max_context=40"]
    result = chat(f"{'x' * 99}\nHi\n", *options, status=1)
    assert "the context holds 40. Send a shorter message, or /clear" in result.stderr
    assert "Cut off after 19 tokens" in result.stderr
