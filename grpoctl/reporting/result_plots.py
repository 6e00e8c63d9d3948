"""Plots of how one policy did, or two on the same tasks."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from ..core.episode import Episode
from ..core.figures import number
from . import drawing
from .differences import change, paired
from .drawing import BLUE, FEW, GREEN, GREY, RED
from .statistics import summarise

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

Sides = Sequence[Sequence[Episode]]
Panel = Callable[["Axes"], None]

MOST_BARS = 12
MOST_POINTS = 500


def comparison(
    label_a: str,
    label_b: str,
    metric: str,
    a: Mapping[str, float],
    b: Mapping[str, float],
    episodes: Sides = (),
    verdict: bool = True,
) -> bytes:
    """Two policies' scores on the tasks that they share: the distributions, and each task before and after.

    With each side's `episodes`, a second row shows success, scenarios and the reward of each episode.
    """
    found, shared = paired(a, b), a.keys() & b.keys()
    pairs = [(a[task], b[task]) for task in sorted(shared)]
    panels = _panels([[episode for episode in side if episode.task.id in shared] for side in episodes])
    interval = "" if found.ci_low is None else f" (95% interval {found.ci_low:+.3g} to {found.ci_high:+.3g})"
    heading = f"{drawing.short(metric)}: {found.mean_a:.3g} to {found.mean_b:.3g}, {found.delta:+.3g}{interval}"
    figure = drawing.new_figure(f"{heading}, {found.verdict}" if verdict else heading, 11, 7.2 if panels else 4.6)
    grid = figure.add_gridspec(2 if panels else 1, 6)
    left, right = figure.add_subplot(grid[0, :2]), figure.add_subplot(grid[0, 2:])
    bars = _histogram(left, pairs, metric, "tasks")
    same = found.tasks - found.gained - found.lost
    drawing.style(right, f"Each task: {found.gained} up, {found.lost} down, {same} same")
    right.set_ylabel(drawing.short(metric), parse_math=False)
    keys = _each_task(right, pairs)
    for place, panel in enumerate(panels):
        panel(figure.add_subplot(grid[1, place * 6 // len(panels) : (place + 1) * 6 // len(panels)]))
    labels = [f"A: {drawing.short(label_a)}", f"B: {drawing.short(label_b)}", *keys]
    drawing.legend(figure, [*bars, *keys.values()], labels, columns=4)
    return drawing.png(figure)


def overview(label: str, episodes: Sequence[Episode]) -> bytes:
    """One policy's episodes, of which at least one is scored."""
    panels = _panels([episodes])
    rows, columns = (2, 2) if len(panels) == 3 else (1, len(panels) + 1)
    figure = drawing.new_figure(label, 11, 3.3 * rows + 0.3)
    first, *others = (figure.add_subplot(rows, columns, place + 1) for place in range(len(panels) + 1))
    _histogram(first, [(reward,) for reward in _rewards(episodes)], "reward", "episodes")
    for panel, axes in zip(panels, others, strict=True):
        panel(axes)
    return drawing.png(figure)


def _panels(sides: Sides) -> list[Panel]:
    """The panels for which the episodes have something to show."""
    rates, scenarios = [_rates(side) for side in sides], [_scenario_means(side) for side in sides]
    panels: list[Panel] = []
    if any(rates):
        panels.append(lambda axes: _bars(axes, "Success rate and reward parts", rates))
    if any(scenarios):
        panels.append(lambda axes: _bars(axes, "Mean reward by scenario", scenarios))
    if sides:
        panels.append(lambda axes: _by_episode(axes, sides))
    return panels


def _rewards(episodes: Sequence[Episode]) -> list[float]:
    return [e.reward for e in episodes if e.graded and e.reward is not None and math.isfinite(e.reward)]


def _rates(episodes: Sequence[Episode]) -> dict[str, float]:
    """Success rates, and parts such as the share of tests passed. One on another scale would flatten these."""
    summary = summarise(episodes)
    success = {} if summary.success_rate is None else {"success rate": summary.success_rate}
    if summary.success_rate_all is not None and summary.success_rate_all != summary.success_rate:
        success = {"success, of scored": success["success rate"], "success, of all": summary.success_rate_all}
    wide = {name for episode in episodes for name, value in episode.parts.items() if abs(value) > 1}
    return success | {name: mean for name, mean in summary.parts.items() if name not in wide}


def _scenario_means(episodes: Sequence[Episode]) -> dict[str, float]:
    scenarios = defaultdict(list)
    for episode in episodes:
        if episode.task.scenario is not None:
            scenarios[str(episode.task.scenario)].append(episode)
    return {name: fmean(rewards) for name in sorted(scenarios) if (rewards := _rewards(scenarios[name]))}


def _colours(sides: int) -> Sequence[str]:
    return (GREY, BLUE)[-sides:]


def _bars(axes: "Axes", title: str, sides: Sequence[Mapping[str, float]]) -> None:
    names = list(dict.fromkeys(name for side in sides for name in side))
    shown, height = names[:MOST_BARS], 0.8 / len(sides)
    drawing.style(axes, title if shown == names else f"{title}: first {len(shown)} of {len(names)}")
    for place, (side, colour) in enumerate(zip(sides, _colours(len(sides)), strict=True)):
        rows = {row - 0.4 + (place + 0.5) * height: side[name] for row, name in enumerate(shown) if name in side}
        bars = axes.barh(list(rows), list(rows.values()), height, color=colour)
        axes.bar_label(bars, fmt=_bar_label, padding=2, fontsize=7)
    axes.set_yticks(range(len(shown)), [drawing.short(name, 20) for name in shown], parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.grid(False)


def _bar_label(value: float) -> str:
    """A bar's value as text. 1.00 and 0.00 are kept for what is exactly that."""
    return f"{float(number(value, '.0%').removesuffix('%')) / 100:.9f}".rstrip("0").ljust(4, "0")


def _by_episode(axes: "Axes", sides: Sides) -> None:
    """Draw the episodes' rewards, or some of many, with the moving average of all."""
    drawing.style(axes, "Reward by episode")
    for side, colour in zip(sides, _colours(len(sides)), strict=True):
        rewards = _rewards(side)
        places = range(1, len(rewards) + 1, 1 + len(rewards) // MOST_POINTS)
        axes.scatter(places, rewards[:: places.step], s=10, color=colour, alpha=0.4, linewidths=0)
        axes.plot(places, drawing.moving_average(rewards, len(rewards) // 16, places.step), color=colour)
    axes.set_xlabel("episode (line: moving mean)")
    drawing.whole_ticks(axes)


def _histogram(axes: "Axes", rows: Sequence[Sequence[float]], metric: str, unit: str) -> list["Artist"]:
    """Draw the distribution of scores. Each row holds a score for each side."""
    import numpy as np
    from matplotlib.ticker import MaxNLocator

    scores = np.array(rows, dtype=float)
    lowest, highest = scores.min(), scores.max()
    # Bins are centred on the extremes, so that the bars for pass and fail stand at 0 and 1.
    bins = 1 + min(16, max(4, 2 * round(math.sqrt(len(rows)) / 2))) if change(lowest, highest) else 1
    width = (highest - lowest) / (bins - 1) if bins > 1 else max(1.0, abs(lowest) / 10)
    edges = lowest + width * (np.arange(bins + 1) - 0.5)
    centres = edges[:-1] + width / 2
    sides = len(rows[0])
    bar = 0.8 * width / sides
    drawing.style(axes, "Distribution")
    axes.set_xlabel(drawing.short(metric), parse_math=False)
    axes.set_ylabel(unit)
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return [
        axes.bar(centres + (place - (sides - 1) / 2) * bar, np.histogram(column, edges)[0], bar, color=colour)[0]
        for place, (column, colour) in enumerate(zip(scores.T, _colours(sides), strict=True))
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
    drawing.whole_ticks(axes)
    return {"up": Line2D([], [], color=GREEN), "down": Line2D([], [], color=RED)}
