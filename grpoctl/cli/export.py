from typing import Annotated, Any

import typer

import grpoctl

from ..display.console import line
from .options import Json
from .outcome import deliver
from .tables import short_path


def export(
    ref: Annotated[str, typer.Argument(help="A run, RUN@STEP, a PEFT folder or a Hub id.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write.")],
    merged: Annotated[bool, typer.Option("--merged", help="A whole model, with the adapter merged in.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Write into a folder that is not empty.")] = False,
    json: Json = False,
) -> None:
    """Write an adapter that stock PEFT loads, with its card and plots."""
    deliver(lambda: grpoctl.export(ref, out, merged=merged, force=force), json, _print)


def _print(result: dict[str, Any]) -> None:
    line(f"Wrote {short_path(result['out'])}: {', '.join(result['files'])}")
    if gap := result["logprob_gap"]:
        line(f"Log-prob gap to the adapter: mean {gap['mean']:.2g}, max {gap['max']:.2g}, over {gap['tokens']} tokens")
    line("Its README.md has the lines that load it.")
