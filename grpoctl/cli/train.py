from typing import Annotated

import typer

import grpoctl

from .options import ENVIRONMENT, GENERAL, GRPO, MODEL, PLAYING, TRAINING, Given, Json, sharing
from .outcome import deliver_with_progress
from .tables import print_result


@sharing(Environment=ENVIRONMENT, Model=MODEL, Playing=PLAYING, Training=TRAINING | GRPO, Settings=GENERAL)
def train(
    given: Given,
    from_dpo: Annotated[str | None, typer.Option(metavar="REF", help="Start from a DPO adapter.")] = None,
    json: Json = False,
) -> None:
    """Train with GRPO, validating on the way, and end with a held-out test."""
    deliver_with_progress(
        lambda watch: grpoctl.train(**given.arguments({"model.adapter": from_dpo}), on_progress=watch),
        json,
        print_result,
    )
