"""The command that serves a checkpoint to programs."""

import signal
import threading
from contextlib import ExitStack, suppress
from typing import Annotated, Any

import typer

import grpoctl

from ..display.console import line, saying
from .options import Given, Json, sharing
from .outcome import deliver

Ref = Annotated[str | None, typer.Argument(help="A run, RUN@STEP or an adapter. By default the latest training run.")]


@sharing("serve")
def serve(
    given: Given,
    ref: Ref = None,
    port: Annotated[int, typer.Option(metavar="N", help="The port to listen on. 0 is any free one.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a key.")] = "127.0.0.1",
    api_key_variable: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable with the key that clients must send.")
    ] = None,
    json: Json = False,
) -> None:
    """Answer OpenAI and Anthropic clients with a checkpoint, until Ctrl-C."""
    serving = grpoctl.serving(ref, port=port, host=host, api_key_variable=api_key_variable, **given)
    with ExitStack() as held, suppress(KeyboardInterrupt):
        held.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        deliver(lambda: held.enter_context(serving), json, _print_serving)
        with saying():
            threading.Event().wait()


def _print_serving(served: dict[str, Any]) -> None:
    base = "" if served["model"] == served["base_model"] else f" (base {served['base_model']})"
    line(f"Serving {served['model']}{base}. Ctrl-C stops.", "bold")
    line(f"OPENAI_BASE_URL={served['base_url']}")
    line(f"ANTHROPIC_BASE_URL={served['anthropic_base_url']}")
