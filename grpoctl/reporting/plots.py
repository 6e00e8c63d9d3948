"""Plots of training, from a run's metrics."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from ..core.mixture import metrics_of
from . import drawing
from .drawing import BLUE, COLOURS, FEW, GREEN, ORANGE

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Series = Sequence[tuple[int, float]]
Metrics = Mapping[str, Series]

PANELS = {
    "loss": "Loss",
    "kl": "KL from the starting policy",
    "distill/kl": "KL from the distillation source",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    "reply_tokens": "Reply tokens",
    "groups_with_signal": "Groups with signal",
    "learning_rate": "Learning rate",
    "step_scale": "Share of the update kept",
}


def curves(run: str, metrics: Metrics, sources: Iterable[str] = ()) -> dict[str, Callable[[], bytes]]:
    """What draws each of a training run's plots, by file name. Each source of a mixture has its own too."""
    files: dict[str, Callable[[], bytes]] = {}
    for source in (None, *sources):
        title, ending = (f"{run}: {source}", f"-{source}.png") if source else (run, ".png")
        own = metrics_of(metrics, source)
        files[f"reward{ending}"] = partial(reward_curve, title, own)
        if not source or "groups" in own:
            files[f"training{ending}"] = partial(training_panels, title, own)
    return files


def reward_curve(title: str, metrics: Metrics) -> bytes:
    """Training reward by step, validation with its interval, and test results."""
    figure = drawing.new_figure(title, 8, 4.5)
    axes = figure.subplots()
    drawing.style_steps(axes, "")
    axes.set_ylabel("mean reward")
    keys: dict[str, Artist] = {}
    if train := _points(metrics, "reward"):
        keys["training"] = _line(axes, train, BLUE)
    if val := _points(metrics, "val/reward"):
        (line,) = axes.plot(list(val), list(val.values()), "o-", color=ORANGE, markersize=4)
        keys["validation (95% interval)" if _band(axes, metrics) else "validation"] = line
    if test := _points(metrics, "test/reward"):
        keys["test"] = axes.scatter(list(test), list(test.values()), marker="D", color=GREEN, zorder=4)
    if keys:
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=3, frameon=False)
    else:
        drawing.note(axes, "No reward recorded yet")
    return drawing.png(figure)


def training_panels(title: str, metrics: Metrics) -> bytes:
    """One small panel for the reward's parts, and one for each training metric that exists."""
    parts = [name for name in sorted(metrics) if name.startswith("reward/") and _points(metrics, name)]
    names = [name for name in PANELS if _points(metrics, name)]
    count = max(1, len(names) + bool(parts))
    columns = count if count <= 3 else math.ceil(count / 2)
    rows = math.ceil(count / columns)
    legend_rows = math.ceil(len(parts) / columns)
    figure = drawing.new_figure(title, max(6, 3.4 * columns), 2.6 * rows + 0.5 + 0.22 * legend_rows)
    panels = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    if parts:
        _parts(figure, panels.pop(0), {name.removeprefix("reward/"): _points(metrics, name) for name in parts}, columns)
    elif not names:
        drawing.note(panels.pop(), "No training step recorded yet")
    for axes, name in zip(panels, names, strict=True):
        drawing.style_steps(axes, PANELS[name])
        _line(axes, _points(metrics, name), BLUE)
    for axes in figure.axes[1:]:
        axes.sharex(figure.axes[0])
    return drawing.png(figure)


def _points(metrics: Metrics, name: str) -> dict[int, float]:
    return {step: value for step, value in sorted(metrics.get(name, ())) if math.isfinite(value)}


def _line(axes: "Axes", points: Mapping[int, float], colour: str, dashes: str = "-") -> "Artist":
    """Draw a series. A long one is drawn faintly, under its moving average."""
    steps, values = list(points), list(points.values())
    if len(steps) <= FEW:
        return axes.plot(steps, values, color=colour, linestyle=dashes, marker=".")[0]
    axes.plot(steps, values, color=colour, alpha=0.25, linewidth=0.8)
    smooth = drawing.moving_average(values, min(50, len(values) // FEW + 1))
    return axes.plot(steps, smooth, color=colour, linestyle=dashes)[0]


def _band(axes: "Axes", metrics: Metrics) -> bool:
    lows, highs = _points(metrics, "val/ci_low"), _points(metrics, "val/ci_high")
    steps = [step for step in lows if step in highs]
    low, high = [lows[step] for step in steps], [highs[step] for step in steps]
    if len(steps) == 1:  # A band of one point has no area.
        axes.vlines(steps, low, high, color=ORANGE, alpha=0.35, linewidth=6)
    elif steps:
        axes.fill_between(steps, low, high, color=ORANGE, alpha=0.18, linewidth=0)
    return bool(steps)


def _parts(figure: "Figure", axes: "Axes", parts: Mapping[str, Mapping[int, float]], columns: int) -> None:
    drawing.style_steps(axes, "Reward parts")
    lines = [
        _line(axes, points, COLOURS[place % len(COLOURS)], ("-", "--", ":")[place // len(COLOURS) % 3])
        for place, points in enumerate(parts.values())
    ]
    drawing.legend(figure, lines, [f"part: {drawing.short(name)}" for name in parts], columns)
