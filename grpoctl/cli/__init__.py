"""The command line. Each command parses, calls a phase and prints, importing what is slow only then."""

import os
import sys
from typing import Annotated

import typer

from ..core.errors import UsageError, refuse_windows
from ..core.streams import survive_closed_streams
from ..session.launch import take_part
from . import chat, inspection, publishing, results, running, serving, show, upkeep
from .options import Command, Group

app = typer.Typer(
    help="Train language models with GRPO in environments. Every episode is kept in one registry, $GRPOCTL_HOME.",
    no_args_is_help=True,
    cls=Group,
    pretty_exceptions_enable=False,
)
for command in (running.demo, running.collect, running.sft, running.dpo, running.train, running.sweep):
    app.command(cls=Command)(command)
app.command("eval", cls=Command)(running.evaluate)
for command in (
    results.compare,
    chat.chat,
    serving.serve,
    publishing.export,
    publishing.push,
    running.resume,
    inspection.runs,
    show.show,
    serving.ui,
    results.report,
    inspection.sql,
    running.rescore,
    inspection.check,
    upkeep.rename,
    upkeep.rm,
    upkeep.gc,
    upkeep.doctor,
):
    app.command(cls=Command)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"grpoctl {version('grpoctl')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        refuse_windows()
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    survive_closed_streams()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        take_part()
        app(prog_name="grpoctl")
    except KeyboardInterrupt:
        sys.exit(130)
