from typing import Annotated, Any

import typer

import grpoctl

from .options import Given, Json, sharing
from .outcome import deliver_with_progress
from .push import Public, Repo, print_push
from .tables import print_result


@sharing("train")
def train(
    given: Given,
    from_dpo: Annotated[str | None, typer.Option(metavar="REF", help="Start from a DPO adapter.")] = None,
    push: Annotated[bool, typer.Option("--push", help="End with a push to the Hub.")] = False,
    repo: Repo = None,
    public: Public = False,
    json: Json = False,
) -> None:
    """Train with GRPO, validating on the way, and end with a held-out test."""
    publishing: dict[str, Any] = {"push": push, "repo": repo, "public": public}
    deliver_with_progress(
        lambda watch: grpoctl.train(**given, from_dpo=from_dpo, **publishing, on_progress=watch), json, _print
    )


def _print(result: dict[str, Any]) -> None:
    print_result(result)
    if "push" in result:
        print_push(result["push"])
