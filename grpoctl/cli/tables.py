"""Results as people read them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from ..core.figures import interval, number, setting
from ..display.console import line, out, plain
from ..reporting.verdicts import errors_left_out, headline

VERDICT_STYLES = {"better": "bold green", "worse": "bold red", "unclear": "bold yellow"}
WHOLE = "All sources: means by weight, counts in all"


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers:
        table.add_column(plain(header), overflow="fold")
    for row in rows:
        table.add_row(*(plain("" if cell is None else cell) for cell in row))
    out.print(table, width=None if out.is_terminal else 200, crop=out.is_terminal)


def short_path(path: str) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path


def left_out(figures: Mapping[str, Any]) -> str:
    """The episodes that a mean leaves out, if there are any."""
    return ", ".join(f"{figures[name]} {name}" for name in ("errors", "unscored") if figures.get(name))


def of_all(figures: Mapping[str, Any]) -> str:
    """What follows a success rate that leaves episodes out."""
    shown = figures["success_rate"] is not None and left_out(figures)
    return f" of scored, {number(figures['success_rate_all'], '.0%')} of all" if shown else ""


def print_figures(columns: Mapping[str, Mapping[str, Any]]) -> None:
    """Summaries side by side, with 95% intervals over tasks."""
    described = [_describe(figures) for figures in columns.values()]
    names = dict.fromkeys(name for rows in described for name, text in rows.items() if text)
    print_table(["", *columns], [[name, *(rows.get(name) for rows in described)] for name in names])


def _describe(figures: Mapping[str, Any]) -> dict[str, str]:
    success = interval(figures["success_rate"], figures["success_low"], figures["success_high"], ".0%")
    unscored = f", {figures['unscored']} unscored" if figures.get("unscored") else ""
    return {
        "reward [95%]": interval(figures["mean_reward"], figures["ci_low"], figures["ci_high"]),
        **{f"  {name}": number(value) for name, value in figures["parts"].items()},
        "success [95%]": success + of_all(figures),
        "spread of passes": number(figures.get("pass_spread")),
        "episodes": f"{figures['episodes']} of {figures['tasks']} tasks, {figures['errors']} errors{unscored}",
        "outcomes": ", ".join(f"{count} {name}" for name, count in figures["outcomes"].items() if count),
        "reply tokens": number(figures["mean_tokens"], ".1f"),
    }


def print_sources(columns: Mapping[str, Mapping[str, Any]]) -> None:
    """Print summaries side by side, and the slices of the last: for each source of a mixture, and then as one."""
    *_, last = columns.values()
    for name, source in last.get("by_source", {}).items():
        line(source_title(name, source), "bold")
        print_sources({title: figures["by_source"][name] for title, figures in columns.items()})
    if last.get("by_source"):
        line(WHOLE, "bold")
    print_figures(columns)
    _print_slices(last)


def source_title(name: str, source: Mapping[str, Any]) -> str:
    return f"Source {name}, weight {source['weight']:g}" + (
        "" if source["weight"] else ": only evaluated, and not in the mean"
    )


def _print_slices(figures: Mapping[str, Any]) -> None:
    for title, named in _slices(figures):
        rows = [
            [name, part["tasks"], *map(_describe(part).get, ("reward [95%]", "success [95%]")), left_out(part)]
            for name, part in named.items()
        ]
        print_table([title, "tasks", "reward [95%]", "success [95%]", "left out"], rows)


def print_slice_differences(comparison: Mapping[str, Any]) -> None:
    for title, named in _slices(comparison):
        _print_differences(title, named, "A", "B")


def _print_differences(title: str, named: Mapping[str, Any], *sides: str) -> None:
    rows = [
        [name, d["tasks"], number(d["mean_a"]), number(d["mean_b"]), _change(d), f"{d['p_value']:.2g}", d["verdict"]]
        for name, d in named.items()
    ]
    print_table([title, "tasks", *sides, "change [95%]", "p (Holm)", "verdict"], rows)


def _slices(result: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    """A single slice would only repeat the whole."""
    return [(key, result[f"by_{key}"]) for key in ("scenario", "difficulty") if len(result.get(f"by_{key}", ())) > 1]


def _change(difference: Mapping[str, Any]) -> str:
    return interval(difference["delta"], difference["ci_low"], difference["ci_high"], "+.3f")


def print_difference(difference: Mapping[str, Any], metric: str = "reward", *sides: Mapping[str, Any]) -> None:
    if sources := difference.get("by_source"):
        _print_differences("source", sources, "before", "after")
        metric = f"the weighted mean of {metric}"
    counts = f"{difference['tasks']} tasks: {difference['gained']} gained, {difference['lost']} lost"
    line(f"Change in {metric} {_change(difference)}, p = {difference['p_value']:.2g} ({counts})")
    if any(errors := [side["errors"] for side in sides]):
        line(errors_left_out(*errors), "yellow")
    if unscored := sum(side.get("unscored", 0) for side in sides):
        line(f"In that change, {unscored} unscored episodes count as failures, with the lowest score.", "yellow")
    style = VERDICT_STYLES["worse" if difference.get("worse_sources") else difference["verdict"]]
    line(f"Verdict: {headline(difference)}", style)
    if difference["verdict"] == "unclear" and (difference["ci_low"] or 0) * (difference["ci_high"] or 0) > 0:
        line("The interval leaves out 0, but the verdict goes by the p-value, which is stricter here.", "dim")


def _print_standings(sweep: Mapping[str, Any]) -> None:
    runs = sweep["runs"]
    headers = ["run", *runs[0]["settings"], "step", sweep["metric"], "minus best [95%]", "verdict"]
    print_table(headers, map(_standing, runs))
    line(
        "On val, against the best at the same step. Verdicts allow for the number of candidates; intervals do not.",
        "dim",
    )
    for row in runs:
        if row["error"]:
            line(f"{row['run']} failed: {row['error'].splitlines()[0]}", "yellow")
    line(f"Best: {sweep['best']}. The sweep took {sweep['steps']} of {sweep['steps_in_full']} steps.", "bold")
    if {row["verdict"] for row in runs} == {"best", "within noise"}:
        line("No candidate differs from it beyond noise. More val tasks or --steps may tell them apart.", "yellow")


def _standing(row: Mapping[str, Any]) -> list[object]:
    change = row["difference"]
    figures = [number(row["score"]), change and _change(change)]
    solved = f", solved at step {row['steps']}" if row["ended"] == "solved" else ""
    return [row["run"], *map(setting, row["settings"].values()), row["step"], *figures, row["verdict"] + solved]


def print_result(result: Mapping[str, Any]) -> None:
    if "winner" in result:
        _print_standings(result)
        print_result(result["winner"])
    if "mean_reward" in result:
        print_sources({f"{result['run']} ({result['split']})": result})
    if result.get("ended") == "solved":
        top = "top" if result.get("test", {}).get("success_rate") else "the best reward seen so far"
        line(f"Solved after {result['steps']} steps: every episode scores {top}.", "green")
    if "test" in result:
        print_sources({"held-out test, start": result["start"], f"step {result['checkpoint']}": result["test"]})
    if result.get("difference"):
        print_difference(result["difference"], "reward", result["start"], result["test"])
    if "adapter" in result:
        line(f"Checkpoint: {short_path(result['adapter'])} ({result['run']}@{result['checkpoint']})")
    for plot in result.get("plots", []):
        line(f"Plot: {short_path(plot)}")
