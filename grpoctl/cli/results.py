"""The commands that set runs side by side."""

from typing import Annotated, Any

import typer

import grpoctl

from ..core.figures import number
from ..display.console import line
from .options import Given, Json, sharing
from .outcome import deliver, deliver_with_progress
from .tables import (
    WHOLE,
    print_difference,
    print_figures,
    print_slice_differences,
    print_table,
    short_path,
    source_title,
)


@sharing("compare")
def compare(
    given: Given,
    refs: Annotated[list[str], typer.Argument(metavar="A [B ...]", help="Runs or checkpoints. A is the baseline.")],
    metric: Annotated[str, typer.Option(help="reward, success, pass@K, tokens, turns, or a reward part.")] = "reward",
    force: Annotated[bool, typer.Option("--force", help="Compare despite other sampling or rewards.")] = False,
    json: Json = False,
) -> None:
    """Compare policies task by task. A training run alone is its start against its final test.

    With --env, --data or another of eval's options, they first play there: to see what training has cost elsewhere.
    """
    deliver_with_progress(
        lambda watch: grpoctl.compare(*refs, metric=metric, force=force, on_progress=watch, **given),
        json,
        _print_compare,
    )


def _print_compare(results: dict[str, Any]) -> None:
    for result in results.get("comparisons", [results]):
        sources = result.get("by_source", {})
        for name, source in sources.items():
            line(source_title(name, source), "bold")
            _print_sides(source)
        if sources:
            line(WHOLE, "bold")
        _print_sides(result)
        print_difference(result, result["metric"], result["a"], result["b"])
        if result["same_policy"]:
            cause = "how it was played" if result["differences"] else "chance"
            line(f"A and B are the same policy, compared with itself. Any change comes from {cause}.", "yellow")
        elif needed := result["tasks_needed"]:
            line(f"If the true change is this large, about {needed:,} tasks would settle it, 4 times in 5.")
        if seen := len(result["seen_in_training"]):
            tasks = sum(part["tasks"] for part in sources.values() or [result])
            line(f"{seen} of the {tasks} tasks were seen in training.", "yellow")
        if result["unshared_tasks"]:
            line(f"{result['unshared_tasks']} tasks are left out, as they were not scored on both sides.", "yellow")
        if unshared := result.get("unshared_sources"):
            line(f"These sources are left out altogether: {', '.join(unshared)}.", "yellow")
        if result["differences"]:
            line(f"They were not played alike: {result['differences']}.", "yellow")
        plots = {f"Plot of {name}": source["plot"] for name, source in sources.items()} or {"Plot": result["plot"]}
        for title, plot in plots.items():
            line(f"{title}: {short_path(plot)}")
    if "comparisons" in results:
        line(
            "The p-values and verdicts are corrected for the number of comparisons (Holm); the intervals are not.",
            "dim",
        )


def _print_sides(result: dict[str, Any]) -> None:
    print_figures({f"{side.upper()}: {result[side]['label']}": result[side] for side in "ab"})
    print_slice_differences(result)
    _print_pass_at_k(result["pass_at_k"])


def _print_pass_at_k(rows: list[dict[str, Any]]) -> None:
    """Print pass@k if there is a k above 1: pass@1 alone would only repeat the success rate."""
    if len(rows) > 1:
        cells = [[f"pass@{row['k']}", row["tasks"], *(number(row[side], ".1%") for side in "ab")] for row in rows]
        print_table(["", "tasks", "A", "B"], cells)


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN [RUN ...]", help="The first is the baseline.")],
    out: Annotated[str | None, typer.Option(metavar="FILE.html", help="The page. Unset: in the run's folder.")] = None,
    summary_out: Annotated[str | None, typer.Option(metavar="FILE", help="The figures, as .json or .csv.")] = None,
    episodes_out: Annotated[str | None, typer.Option(metavar="FILE", help="Every episode, as .jsonl or .csv.")] = None,
    max_episodes: Annotated[int, typer.Option(metavar="N", help="The most transcripts in the page.")] = 600,
    tokens: Annotated[bool, typer.Option(help="Mark the trained tokens, which loads the tokenizer.")] = True,
    json: Json = False,
) -> None:
    """Write one HTML page about the runs that works offline, or export their figures and episodes."""
    files: dict[str, Any] = {"out": out, "summary_out": summary_out, "episodes_out": episodes_out}
    deliver(lambda: grpoctl.report(*runs, **files, max_episodes=max_episodes, tokens=tokens), json, _print_report)


def _print_report(result: dict[str, Any]) -> None:
    for kind, path in result["files"].items():
        line(f"{kind.capitalize()}: {short_path(path)}")
