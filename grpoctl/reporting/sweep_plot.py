"""A sweep's plot: each candidate's validation by step, and its distance from the winner."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from . import drawing
from .drawing import BLUE, GREEN, GREY, RED
from .plots import Series

COLOURS = {"best": GREEN, "within noise": BLUE, "worse": RED, "better": GREEN, "failed": GREY}


class Curve(NamedTuple):
    """A candidate's validations, and its `row` of the sweep's result."""

    label: str
    points: Series
    row: Mapping[str, Any]


def sweep_plot(title: str, metric: str, curves: Sequence[Curve]) -> bytes:
    """The winner comes first."""
    figure = drawing.new_figure(title, 12, max(4, 1.5 + 0.32 * len(curves)))
    by_step, distances = figure.subplots(1, 2)
    drawing.style_steps(by_step, "Validation")
    by_step.set_ylabel(drawing.short(metric), parse_math=False)
    drawing.style(distances, "Minus the best at that step, with 95% intervals")
    distances.axvline(0, color=GREY, linewidth=0.8)
    marks = {}
    for place, (_, points, row) in enumerate(curves):
        word = row["verdict"]
        look: dict[str, Any] = {"color": COLOURS[word], "zorder": 3 if word == "best" else 2}
        (marks[word],) = by_step.plot([step for step, _ in points], [value for _, value in points], ".-", **look)
        difference = row["difference"] or {}
        if difference or word == "best":
            distances.plot(difference.get("delta", 0), place, "o", **look)
        if difference.get("ci_low") is not None:
            distances.hlines(place, difference["ci_low"], difference["ci_high"], **look)
    steps = [f", step {curve.row['step']}" if curve.row["step"] else "" for curve in curves]
    labels = [drawing.short(curve.label, 60) + step for curve, step in zip(curves, steps, strict=True)]
    distances.set_yticks(range(len(curves)), labels, fontsize=8, parse_math=False)
    distances.set_ylim(len(curves) - 0.5, -0.5)
    drawing.legend(figure, list(marks.values()), list(marks), columns=len(marks))
    return drawing.png(figure)
