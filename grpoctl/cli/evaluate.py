from dataclasses import replace
from typing import Annotated

import typer

import grpoctl

from .options import ENVIRONMENT, GENERAL, MODEL, PLAYING, Given, Json, sharing
from .outcome import deliver_with_progress
from .tables import print_result

EVALUATING = PLAYING | {
    flag: replace(PLAYING[flag], key=PLAYING[flag].key.replace("rollout.", "eval."))
    for flag in ("--num-generations", "--temperature")
}


@sharing(Environment=ENVIRONMENT, Model=MODEL, Playing=EVALUATING, Settings=GENERAL)
def evaluate(
    given: Given,
    ref: Annotated[str | None, typer.Argument(help="What to evaluate. A run brings its settings.")] = None,
    json: Json = False,
) -> None:
    """Play held-out tasks, greedily by default, and give the results with intervals."""
    deliver_with_progress(
        lambda watch: grpoctl.evaluate(**given.arguments({"model.adapter": ref}), on_progress=watch), json, print_result
    )
