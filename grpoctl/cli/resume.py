from typing import Annotated

import typer

import grpoctl

from .options import GENERAL, PLAYING, Given, Json, sharing
from .outcome import deliver_with_progress
from .tables import print_result

FLAGS = ("--sampler", "--server", "--ray", "--max-concurrency", "--set")


@sharing(Machinery={flag: (PLAYING | GENERAL)[flag] for flag in FLAGS})
def resume(
    given: Given,
    run: str,
    steps: Annotated[int | None, typer.Option(min=1, help="Extend a training run to this many steps.")] = None,
    json: Json = False,
) -> None:
    """Do whatever a run still owes, with its stored settings."""
    deliver_with_progress(
        lambda watch: grpoctl.resume(run, steps=steps, **given.arguments(), on_progress=watch), json, print_result
    )
