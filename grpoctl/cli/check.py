import textwrap
from typing import Annotated, Any

import typer

import grpoctl

from ..display.console import line
from .options import Given, Json, sharing
from .outcome import deliver
from .tables import number, print_table


@sharing("check")
def check(
    given: Given,
    tasks: Annotated[int, typer.Option(min=1, help="Tasks to play from each split.")] = 3,
    json: Json = False,
) -> None:
    """Audit an environment with its expert, doing nothing, rubbish and its known cheats. Exits 1 on a problem."""
    if not deliver(lambda: grpoctl.check(**given, tasks=tasks), json, _print)["passed"]:
        raise typer.Exit(1)


def _print(result: dict[str, Any]) -> None:
    line("A prompt, as the model sees it", "bold")
    line(textwrap.indent(result["prompt"] or "", "  "))
    line(f"Tasks: {_listed(result['tasks'])}")
    line(f"Tasks in two splits: {_listed(result['overlap'])}")
    line(f"Prompt tokens: {_listed(result['prompt_tokens'])}, of a context of {result['context']}")
    line(f"Bad rows, which runs skip: {len(result['bad_rows'])}")
    for row in result["bad_rows"][:20]:
        line(f"  {row}", "yellow")
    rows = [
        [name, number(figures["mean_reward"]), f"{figures['successes']} of {figures['episodes']}", figures["errors"]]
        for name, figures in result["policies"].items()
    ]
    print_table(["policy", "reward", "successes", "errors"], rows)
    for note in result["notes"]:
        line(f"Note: {note}", "yellow")
    for problem in result["problems"]:
        line(f"Problem: {problem}", "red")
    line(*(("The check passed.", "bold green") if result["passed"] else ("The check failed.", "bold red")))


def _listed(values: dict[str, int]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())
