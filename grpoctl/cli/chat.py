"""The command that holds a conversation in the terminal."""

import importlib
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

import typer

from ..display.console import line, plain, say, saying
from ..rollout.gateway.request import Delta, Exhausted, Refused
from .options import Given, sharing
from .outcome import deliver
from .serving import Ref

if TYPE_CHECKING:
    from ..phases.serving.talk import Talk

CLEAR = "/clear"


@sharing("chat")
def chat(
    given: Given,
    ref: Ref = None,
    against: Annotated[str | None, typer.Option(metavar="REF", help="Also answers each message, as RUN@0.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes the replies repeatable.")] = None,
) -> None:
    """Talk with a checkpoint. Each line of a pipe is a message."""
    from ..api.serving import talking

    with ExitStack() as held:
        talks = deliver(lambda: held.enter_context(talking(ref, against, **given)), False, _greet)
        held.enter_context(saying())
        seeds, failed = random.Random(seed), False
        for text in _typed() if sys.stdin.isatty() else _piped():
            if text.strip() == CLEAR:
                for talk in talks:
                    talk.history.clear()
                say("The history is cleared.", "dim")
            elif text.strip():
                shared = seeds.getrandbits(63)  # So that two policies differ by their weights, and not by luck.
                for talk in talks:
                    if len(talks) > 1:
                        line(f"{talk.name}:", "bold cyan")
                    failed |= not _answer(talk, text, shared)
    raise typer.Exit(int(failed and not sys.stdin.isatty()))


def _greet(talks: Sequence["Talk"]) -> None:
    keys = f" Ctrl-C ends a reply, Ctrl-D the chat, and {CLEAR} forgets the history." if sys.stdin.isatty() else ""
    say(f"Talking with {' and '.join(talk.name for talk in talks)}.{keys}", "dim")


def _typed() -> Iterator[str]:
    # Importing it gives `input` its line editing. With this setting, pasted lines are one message.
    importlib.import_module("readline").parse_and_bind("set enable-bracketed-paste on")
    while True:
        try:
            say("")
            yield input("> ")
        except KeyboardInterrupt:
            say("")
        except EOFError:
            say("")
            return


def _piped() -> Iterator[str]:
    return (text.decode("utf-8-sig", "replace").rstrip("\r\n") for text in sys.stdin.buffer)


def _answer(talk: "Talk", text: str, seed: int) -> bool:
    """Print the reply as it comes, with its thinking dimmed on stderr. False: there is none."""
    thinking = False

    def show(delta: Delta) -> None:
        nonlocal thinking
        if delta.text:
            if thinking and not delta.thinking:
                say("\n")
            thinking = delta.thinking
            piece = plain(delta.text).plain  # Not through rich, which would turn tabs into spaces.
            typer.echo(typer.style(piece, dim=True) if thinking else piece, nl=False, err=thinking)

    try:
        reply = talk.answer(text, seed, show)
    except Exhausted as error:
        say(f"{error} Send a shorter message, or {CLEAR} to forget the history.", "red")
        return False
    except Refused as error:
        say(error, "red")
        return False
    line("")
    if reply is None and not sys.stdin.isatty():
        raise KeyboardInterrupt
    if reply and reply.cut_off:
        say(f"[Cut off after {reply.reply_tokens} tokens, by --max-new-tokens or the end of the context.]", "yellow")
    return True
