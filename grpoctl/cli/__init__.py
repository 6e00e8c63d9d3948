"""The command line. Each command's module parses, calls a phase and prints, importing what is slow only then."""

import os
import sys

import typer

from ..phases.launch import take_part
from . import (
    check,
    collect,
    compare,
    demo,
    doctor,
    dpo,
    evaluate,
    export,
    gc,
    push,
    report,
    rescore,
    resume,
    runs,
    sft,
    show,
    sql,
    train,
)

app = typer.Typer(
    help="Train language models with GRPO in environments. Every episode is kept in one registry, $GRPOCTL_HOME.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo.demo, collect.collect, sft.sft, dpo.dpo, train.train):
    app.command()(command)
app.command("eval")(evaluate.evaluate)
for command in (
    compare.compare,
    export.export,
    push.push,
    resume.resume,
    runs.runs,
    show.show,
    report.report,
    sql.sql,
    rescore.rescore,
    check.check,
    gc.gc,
    doctor.doctor,
):
    app.command()(command)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        take_part()
        app(prog_name="grpoctl")
    except KeyboardInterrupt:
        sys.exit(130)
