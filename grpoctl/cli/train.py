from typing import Annotated, Any

import typer

import grpoctl

from ..core.errors import RunError, UsageError
from ..core.progress import OnProgress
from .options import ENVIRONMENT, GENERAL, GRPO, MODEL, PLAYING, TRAINING, Given, Json, sharing
from .outcome import deliver_with_progress
from .push import Public, Repo, print_push
from .tables import print_result


@sharing(Environment=ENVIRONMENT, Model=MODEL, Playing=PLAYING, Training=TRAINING | GRPO, Settings=GENERAL)
def train(
    given: Given,
    from_dpo: Annotated[str | None, typer.Option(metavar="REF", help="Start from a DPO adapter.")] = None,
    push: Annotated[bool, typer.Option("--push", help="End with a push to the Hub.")] = False,
    repo: Repo = None,
    public: Public = False,
    json: Json = False,
) -> None:
    """Train with GRPO, validating on the way, and end with a held-out test."""

    def work(watch: OnProgress) -> dict[str, Any]:
        arguments = given.arguments({"model.adapter": from_dpo})
        if push:
            from ..phases.push import check_before_training

            check_before_training(repo, public)
        elif repo or public:
            raise UsageError("--repo and --public say how to push. Add --push.")
        result = grpoctl.train(**arguments, on_progress=watch)
        return result | {"push": _push(result["run"], repo, public)} if push else result

    deliver_with_progress(work, json, _print)


def _push(run: str, repo: str | None, public: bool) -> dict[str, Any]:
    try:
        return grpoctl.push(run, repo=repo, public=public)
    except (UsageError, RunError) as error:
        options = (f" --repo {repo}" if repo else "") + (" --public" if public else "")
        raise RunError(
            f"{error}\n{run} is trained and kept. To try again: grpoctl push {run} --hub{options}"
        ) from error


def _print(result: dict[str, Any]) -> None:
    print_result(result)
    if "push" in result:
        print_push(result["push"])
