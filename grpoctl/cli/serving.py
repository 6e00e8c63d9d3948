"""The commands that serve until Ctrl-C: a checkpoint to programs, and the registry to a browser."""

import signal
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Annotated, Any

import typer

import grpoctl

from ..display.console import line, saying
from .options import Given, Json, sharing
from .outcome import deliver
from .tables import short_path

Ref = Annotated[str | None, typer.Argument(help="A run, RUN@STEP or an adapter. By default the latest training run.")]
Port = Annotated[int, typer.Option(metavar="N", help="The port to listen on. 0 is any free one.")]


@sharing("serve")
def serve(
    given: Given,
    ref: Ref = None,
    port: Port = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a key.")] = "127.0.0.1",
    api_key_variable: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable with the key that clients must send.")
    ] = None,
    json: Json = False,
) -> None:
    """Answer OpenAI and Anthropic clients with a checkpoint, until Ctrl-C."""
    serving = grpoctl.serving(ref, port=port, host=host, api_key_variable=api_key_variable, **given)
    _until_stopped(serving, json, _print_serving)


def ui(port: Port = 8765, json: Json = False) -> None:
    """Watch runs live in a browser on this machine: curves, transcripts and comparisons."""
    from ..api.watching import showing

    _until_stopped(showing(port), json, _print_ui)


def _until_stopped(serving: AbstractContextManager[Any], json: bool, show: Callable[[Any], None]) -> None:
    with ExitStack() as held, suppress(KeyboardInterrupt):
        held.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        deliver(lambda: held.enter_context(serving), json, show)
        with saying():
            threading.Event().wait()


def _print_serving(served: dict[str, Any]) -> None:
    base = "" if served["model"] == served["base_model"] else f" (base {served['base_model']})"
    line(f"Serving {served['model']}{base}. Ctrl-C stops.", "bold")
    line(f"OPENAI_BASE_URL={served['base_url']}")
    line(f"ANTHROPIC_BASE_URL={served['anthropic_base_url']}")


def _print_ui(shown: dict[str, Any]) -> None:
    line(f"The runs in {short_path(shown['home'])} are at {shown['url']}", "bold")
    line("Ctrl-C stops.", "dim")
