"""The commands that list runs, query the registry and audit an environment."""

import textwrap
from typing import Annotated, Any

import typer

import grpoctl

from ..core.figures import number
from ..core.mixture import about_source
from ..display.console import line
from .options import Given, Json, sharing
from .outcome import deliver
from .tables import left_out, print_table


def runs(json: Json = False) -> None:
    """List the runs, each with the one that it builds on."""
    deliver(grpoctl.runs, json, _print_runs)


def _print_runs(rows: list[dict[str, Any]]) -> None:
    if not rows:
        line("There are no runs yet. Try: grpoctl demo")
        return
    print_table(["name", "kind", "status", "env", "model", "from", "reward", "success"], map(_cells, rows))


def _cells(run: dict[str, Any]) -> list[object]:
    env, model = ((run[key] or "").rpartition("/")[2] for key in ("env", "model"))
    parent = f"{run['parent']}@{run['parent_step']}" if run["parent_step"] else run["parent"]
    reward = number(run["mean_reward"]) + (f" ({left_out(run)})" if left_out(run) else "")
    reward += f" (worse on {', '.join(run['worse_sources'])})" if run["worse_sources"] else ""
    of_all = left_out(run) and number(run["success_rate_all"], ".0%")
    success = f"{of_all} of all" if of_all else number(run["success_rate"], ".0%")
    return [run["name"], run["kind"], run["status"], env, model, parent, reward, success]


def sql(query: str, json: Json = False) -> None:
    """Query the registry, read-only. Its views are runs, episodes, metrics and settings."""
    deliver(lambda: grpoctl.sql(query), json, _print_sql)


def _print_sql(rows: list[dict[str, Any]]) -> None:
    if rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    else:
        line("No rows.")


@sharing("check")
def check(
    given: Given,
    tasks: Annotated[int, typer.Option(min=1, help="Tasks to play from each split.")] = 3,
    json: Json = False,
) -> None:
    """Audit an environment with its expert, doing nothing, rubbish and its known cheats. Exits 1 on a problem."""
    if not deliver(lambda: grpoctl.check(**given, tasks=tasks), json, _print_check)["passed"]:
        raise typer.Exit(1)


def _print_check(result: dict[str, Any]) -> None:
    for name, own in result.get("by_source", {None: result}).items():
        _print_source(name, own)
    for note in result["notes"]:
        line(f"Note: {note}", "yellow")
    for problem in result["problems"]:
        line(f"Problem: {problem}", "red")
    line(*(("The check passed.", "bold green") if result["passed"] else ("The check failed.", "bold red")))


def _print_source(name: str | None, result: dict[str, Any]) -> None:
    line(about_source(name, "A prompt, as the model sees it"), "bold")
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


def _listed(values: dict[str, int]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())
