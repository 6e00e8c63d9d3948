"""A reward curve in plain characters."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

HEIGHT, WIDTH = 8, 60
MARKS = {"reward": ("*", "training"), "val/reward": ("o", "validation")}


def reward_curve(metrics: Mapping[str, Sequence[tuple[int, float]]]) -> list[str]:
    """The curve's lines, or none under two steps. Steps that share a column are averaged."""
    series = {name: [point for point in metrics.get(name, ()) if math.isfinite(point[1])] for name in MARKS}
    steps = sorted({step for points in series.values() for step, _ in points})
    if len(steps) < 2:
        return []
    columns = {name: _columns(points, steps[0], steps[-1]) for name, points in series.items() if points}
    values = [value for means in columns.values() for value in means.values()]
    low, high = min(values), max(values)
    grid = [[" "] * WIDTH for _ in range(HEIGHT if high > low else 1)]
    for name, means in columns.items():
        for column, value in means.items():
            grid[round((high - value) / (high - low or 1) * (HEIGHT - 1))][column] = MARKS[name][0]
    labels = {0: f"{high:.3g}", len(grid) - 1: f"{low:.3g}"}
    return [
        "reward by step: " + ", ".join(" ".join(MARKS[name]) for name in columns),
        *(f"{labels.get(row, ''):>9} |{''.join(cells)}".rstrip() for row, cells in enumerate(grid)),
        f"{'':>9} +{'-' * WIDTH}",
        f"{'':>11}{steps[0]:<{WIDTH // 2}}{steps[-1]:>{WIDTH // 2}}",
    ]


def _columns(points: Sequence[tuple[int, float]], first: int, last: int) -> dict[int, float]:
    columns = defaultdict(list)
    for step, value in points:
        columns[round((step - first) / (last - first) * (WIDTH - 1))].append(value)
    return {column: fmean(values) for column, values in columns.items()}
