"""A mixture's figures as a whole, from those of its sources."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

Figures = dict[str, Any]

COUNTS = ("episodes", "tasks", "scored", "errors", "unscored")
INTERVALS = {"mean_reward": ("ci_low", "ci_high"), "success_rate": ("success_low", "success_high")}


def combined(by_source: Mapping[str | None, Figures], weights: Mapping[str, float]) -> Figures:
    """Counts are sums over all the sources. Means are weighted, and exist where each weighted source has one.

    If only sources of weight 0 have scores, they count alike. A plain run's figures stay as they are.
    """
    if None in by_source:
        return by_source[None]
    named: dict[str, Figures] = {
        name: by_source[name] | {"weight": weight} for name, weight in weights.items() if name in by_source
    }
    scored = [figures for figures in named.values() if figures["scored"]]
    weighted = [(own["weight"], own) for own in scored if own["weight"]] or [(1.0, own) for own in scored]
    shared = [(weight / sum(weight for weight, _ in weighted), own) for weight, own in weighted]
    whole: Figures = {key: sum(own[key] for own in named.values()) for key in COUNTS}
    for key in (*INTERVALS, "success_rate_all", "mean_tokens"):
        whole[key] = _mean([(share, own[key]) for share, own in shared])
    for key, (low, high) in INTERVALS.items():
        whole |= {low: _end(whole[key], shared, key, low, -1), high: _end(whole[key], shared, key, high, 1)}
    names = sorted({part for _, own in shared for part in own["parts"]})
    parts = {part: _mean([(share, own["parts"].get(part)) for share, own in shared]) for part in names}
    return whole | {
        "parts": {part: mean for part, mean in parts.items() if mean is not None},
        "outcomes": dict(sum((Counter(own["outcomes"]) for own in named.values()), Counter[str]()).most_common()),
        "by_scenario": {},
        "by_difficulty": {},
        "by_source": named,
    }


def _mean(values: list[tuple[float, Any]]) -> float | None:
    known = values and all(value is not None for _, value in values)
    return math.fsum(share * value for share, value in values) if known else None


def _end(mean: float | None, shared: list[tuple[float, Figures]], key: str, end: str, sign: int) -> float | None:
    """One end of a weighted mean's interval: its sources' margins add up in quadrature (Zou and Donner 2008)."""
    if mean is None or any(own[end] is None for _, own in shared):
        return None
    return mean + sign * math.hypot(*(share * (own[end] - own[key]) for share, own in shared))
