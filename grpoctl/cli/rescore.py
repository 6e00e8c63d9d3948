from typing import Annotated

import typer

import grpoctl

from .options import Given, Json, sharing
from .outcome import deliver_with_progress
from .tables import print_result


@sharing("rescore")
def rescore(
    given: Given, run: Annotated[str, typer.Argument(help="The run whose episodes are graded.")], json: Json = False
) -> None:
    """Grade a run's stored episodes with another reward, as a new run, without the model."""
    deliver_with_progress(lambda watch: grpoctl.rescore(run, **given, on_progress=watch), json, print_result)
