"""The commands that start or resume a run."""

from typing import Annotated, Any

import typer

import grpoctl

from ..display.console import line
from .options import Given, Json, sharing
from .outcome import deliver_with_progress
from .publishing import Public, Repo, print_push
from .tables import print_result

FromDpo = Annotated[str | None, typer.Option(metavar="REF", help="Start from a DPO adapter.")]
TRY = "A setting and its values. Repeatable: each combination is a candidate."


@sharing("demo")
def demo(given: Given, json: Json = False) -> None:
    """Teach a small model to answer in JSON, in minutes on a CPU, and test it before and after."""
    deliver_with_progress(
        lambda watch: grpoctl.train(**given, recipe="demo", config="", on_progress=watch), json, _print_demo
    )


def _print_demo(result: dict[str, Any]) -> None:
    print_result(result)
    line(f"To read what it wrote: grpoctl show {result['run']}", "dim")


@sharing("collect")
def collect(given: Given, json: Json = False) -> None:
    """Play tasks, and store the episodes."""
    deliver_with_progress(lambda watch: grpoctl.collect(**given, on_progress=watch), json, print_result)


@sharing("sft")
def sft(given: Given, json: Json = False) -> None:
    """Imitate the best episodes of a run, or the examples in a file."""
    deliver_with_progress(lambda watch: grpoctl.sft(**given, on_progress=watch), json, print_result)


@sharing("dpo")
def dpo(given: Given, json: Json = False) -> None:
    """Learn to prefer the best episode of each group to the worst, or the preferences in a file."""
    deliver_with_progress(lambda watch: grpoctl.dpo(**given, on_progress=watch), json, print_result)


@sharing("train")
def train(
    given: Given,
    from_dpo: FromDpo = None,
    push: Annotated[bool, typer.Option("--push", help="End with a push to the Hub.")] = False,
    repo: Repo = None,
    public: Public = False,
    json: Json = False,
) -> None:
    """Train with GRPO, validating on the way, and end with a held-out test."""
    publishing: dict[str, Any] = {"push": push, "repo": repo, "public": public}
    deliver_with_progress(
        lambda watch: grpoctl.train(**given, from_dpo=from_dpo, **publishing, on_progress=watch), json, _print_train
    )


@sharing("sweep")
def sweep(
    given: Given,
    tried: Annotated[list[str] | None, typer.Option("--try", metavar="KEY=A,B", help=TRY)] = None,
    from_dpo: FromDpo = None,
    push: Annotated[bool, typer.Option("--push", help="End with a push of the winner to the Hub.")] = False,
    repo: Repo = None,
    public: Public = False,
    json: Json = False,
) -> None:
    """Train with several settings, pause the worse half on val after each round, and test only the winner."""
    given |= {"try_": tried, "from_dpo": from_dpo, "push": push, "repo": repo, "public": public}
    deliver_with_progress(lambda watch: grpoctl.sweep(**given, on_progress=watch), json, _print_train)


def _print_train(result: dict[str, Any]) -> None:
    print_result(result)
    if "push" in result:
        print_push(result["push"])


@sharing("eval")
def evaluate(
    given: Given,
    ref: Annotated[str | None, typer.Argument(help="What to evaluate. A run brings its settings.")] = None,
    json: Json = False,
) -> None:
    """Play held-out tasks, greedily by default, and give the results with intervals."""
    deliver_with_progress(lambda watch: grpoctl.evaluate(ref=ref, **given, on_progress=watch), json, print_result)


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


@sharing("rescore")
def rescore(
    given: Given, run: Annotated[str, typer.Argument(help="The run whose episodes are graded.")], json: Json = False
) -> None:
    """Grade a run's stored episodes with another reward, as a new run, without the model."""
    deliver_with_progress(lambda watch: grpoctl.rescore(run, **given, on_progress=watch), json, print_result)
