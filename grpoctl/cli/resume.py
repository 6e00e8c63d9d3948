from typing import Annotated

import typer

import grpoctl

from .options import Given, Json, sharing
from .outcome import deliver_with_progress
from .tables import print_result


@sharing("resume")
def resume(
    given: Given,
    run: str,
    steps: Annotated[int | None, typer.Option(min=1, help="Extend a training run to this many steps.")] = None,
    json: Json = False,
) -> None:
    """Do whatever a run still owes, with its stored settings."""
    deliver_with_progress(
        lambda watch: grpoctl.resume(run, steps=steps, **given, on_progress=watch), json, print_result
    )
