from typing import Annotated

import typer

import grpoctl

from .options import Given, Json, sharing
from .outcome import deliver_with_progress
from .tables import print_result


@sharing("eval")
def evaluate(
    given: Given,
    ref: Annotated[str | None, typer.Argument(help="What to evaluate. A run brings its settings.")] = None,
    json: Json = False,
) -> None:
    """Play held-out tasks, greedily by default, and give the results with intervals."""
    deliver_with_progress(lambda watch: grpoctl.evaluate(ref=ref, **given, on_progress=watch), json, print_result)
