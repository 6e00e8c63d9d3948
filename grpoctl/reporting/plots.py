"""Plots as PNG bytes, each on a figure of its own: nothing here touches pyplot."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from .differences import change, paired

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Series = Sequence[tuple[int, float]]
Metrics = Mapping[str, Series]

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#8C8C8C"
COLOURS = (BLUE, ORANGE, GREEN, RED, "#CC79A7", "#56B4E9", "#000000")
PANELS = {
    "loss": "Loss",
    "kl": "KL from the starting policy",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    "reply_tokens": "Reply tokens",
    "groups_with_signal": "Groups with signal",
    "learning_rate": "Learning rate",
}
FEW = 40
"""Up to this many steps or tasks are drawn one by one."""


def reward_curve(title: str, metrics: Metrics) -> bytes:
    """Training reward by step, validation with its interval, and test results."""
    figure = _figure(title, 8, 4.5)
    axes = figure.subplots()
    _style_steps(axes, "")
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
        _note(axes, "No reward recorded yet")
    return _png(figure)


def training_panels(title: str, metrics: Metrics) -> bytes:
    """One small panel for the reward's parts, and one for each training metric that exists."""
    parts = [name for name in sorted(metrics) if name.startswith("reward/") and _points(metrics, name)]
    names = [name for name in PANELS if _points(metrics, name)]
    count = max(1, len(names) + bool(parts))
    columns = count if count <= 3 else math.ceil(count / 2)
    rows = math.ceil(count / columns)
    legend_rows = math.ceil(len(parts) / columns)
    figure = _figure(title, max(6, 3.4 * columns), 2.6 * rows + 0.5 + 0.22 * legend_rows)
    panels = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    if parts:
        _parts(figure, panels.pop(0), {name.removeprefix("reward/"): _points(metrics, name) for name in parts}, columns)
    elif not names:
        _note(panels.pop(), "No training step recorded yet")
    for axes, name in zip(panels, names, strict=True):
        _style_steps(axes, PANELS[name])
        _line(axes, _points(metrics, name), BLUE)
    for axes in figure.axes[1:]:
        axes.sharex(figure.axes[0])
    return _png(figure)


def comparison(label_a: str, label_b: str, metric: str, a: Mapping[str, float], b: Mapping[str, float]) -> bytes:
    """Two policies' scores on the tasks that they share: the distributions, and each task before and after."""
    found = paired(a, b)
    pairs = [(a[task], b[task]) for task in sorted(a.keys() & b.keys())]
    interval = "" if found.ci_low is None else f" (95% interval {found.ci_low:+.3g} to {found.ci_high:+.3g})"
    heading = f"{_short(metric)}: {found.mean_a:.3g} to {found.mean_b:.3g}, {found.delta:+.3g}{interval}"
    figure = _figure(f"{heading}, {found.verdict}", 11, 4.6)
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    _style(left, "Distribution")
    left.set_xlabel(_short(metric), parse_math=False)
    bars = _histogram(left, pairs)
    _style(right, f"Each task: {found.gained} up, {found.lost} down, {found.tasks - found.gained - found.lost} same")
    right.set_ylabel(_short(metric), parse_math=False)
    keys = _each_task(right, pairs)
    labels = [f"A: {_short(label_a)}", f"B: {_short(label_b)}", *keys]
    _legend(figure, [*bars, *keys.values()], labels, columns=4)
    return _png(figure)


def _points(metrics: Metrics, name: str) -> dict[int, float]:
    return {step: value for step, value in sorted(metrics.get(name, ())) if math.isfinite(value)}


def _line(axes: "Axes", points: Mapping[int, float], colour: str, dashes: str = "-") -> "Artist":
    """A long series is drawn faintly, under its moving average."""
    steps, values = list(points), list(points.values())
    if len(steps) <= FEW:
        return axes.plot(steps, values, color=colour, linestyle=dashes, marker=".")[0]
    axes.plot(steps, values, color=colour, alpha=0.25, linewidth=0.8)
    half = min(50, len(values) // FEW + 1)
    smooth = [fmean(values[max(0, at - half) : at + half + 1]) for at in range(len(values))]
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
    _style_steps(axes, "Reward parts")
    lines = [
        _line(axes, points, COLOURS[place % len(COLOURS)], ("-", "--", ":")[place // len(COLOURS) % 3])
        for place, points in enumerate(parts.values())
    ]
    _legend(figure, lines, [f"part: {_short(name)}" for name in parts], columns)


def _histogram(axes: "Axes", pairs: Sequence[tuple[float, float]]) -> list["Artist"]:
    import numpy as np
    from matplotlib.ticker import MaxNLocator

    scores = np.array(pairs, dtype=float)
    lowest, highest = scores.min(), scores.max()
    # Bins are centred on the extremes, so that the bars for pass and fail stand at 0 and 1.
    bins = 1 + min(16, max(4, 2 * round(math.sqrt(len(pairs)) / 2))) if change(lowest, highest) else 1
    width = (highest - lowest) / (bins - 1) if bins > 1 else max(1.0, abs(lowest) / 10)
    edges = lowest + width * (np.arange(bins + 1) - 0.5)
    centres = edges[:-1] + width / 2
    axes.set_ylabel("tasks")
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return [
        axes.bar(centres + shift * width, np.histogram(column, edges)[0], 0.4 * width, color=colour)[0]
        for column, shift, colour in zip(scores.T, (-0.2, 0.2), (GREY, BLUE), strict=True)
    ]


def _each_task(axes: "Axes", pairs: Sequence[tuple[float, float]]) -> dict[str, "Artist"]:
    """A stroke from A to B for each task. Sorting keeps them apart where a scatter of pass/fail would be four dots."""
    from matplotlib.lines import Line2D

    before, after = zip(*sorted(pairs), strict=True)
    places = range(1, len(pairs) + 1)
    colours = [GREEN if change(old, new) > 0 else RED for old, new in zip(before, after, strict=True)]
    few = len(pairs) <= FEW
    axes.vlines(places, before, after, colors=colours, linewidth=min(2.5, 300 / len(pairs)), alpha=0.6)
    size = 30 if few else max(2, 1200 / len(pairs))
    axes.scatter(places, before, s=size * 2.2, color=GREY, linewidths=0, zorder=3)
    axes.scatter(places, after, s=size, color=BLUE, linewidths=0, zorder=4)
    axes.set_xlabel("tasks, in order of A's score")
    _whole_ticks(axes)
    return {"up": Line2D([], [], color=GREEN), "down": Line2D([], [], color=RED)}


def _figure(title: str, width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
    figure.suptitle(_short(title, int(width * 10)), parse_math=False)
    return figure


def _style(axes: "Axes", title: str) -> None:
    axes.set_title(title, fontsize=10, loc="right")  # The top left is where an axis puts its power of ten.
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)
    axes.ticklabel_format(axis="y", scilimits=(-3, 5), useOffset=False)


def _style_steps(axes: "Axes", title: str) -> None:
    _style(axes, title)
    axes.set_xlabel("step")
    _whole_ticks(axes)


def _whole_ticks(axes: "Axes") -> None:
    from matplotlib.ticker import MaxNLocator

    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def _legend(figure: "Figure", marks: Sequence["Artist"], labels: Sequence[str], columns: int) -> None:
    legend = figure.legend(marks, labels, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _note(axes: "Axes", text: str) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, text, color=GREY, ha="center", transform=axes.transAxes)


def _short(name: str, limit: int = 36) -> str:
    """One printable line. The middle goes, since paths and checkpoints differ at their ends."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if len(name) <= limit else f"{name[: limit // 2]}…{name[1 - limit // 2 :]}"


def _png(figure: "Figure") -> bytes:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # A name in a script that the font lacks.
        FigureCanvasAgg(figure).print_figure(buffer, format="png", metadata={"Software": None})
    return buffer.getvalue()
