"""Verdicts on a mixture: one on the weighted mean, and one on each source, corrected for their number."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ..core.episode import Episode
from ..core.mixture import by_source
from .differences import ALPHA, paired
from .statistics import paired_means

Means = tuple[dict[str, float], dict[str, float]]
"""Each task's score under A and under B."""
Change = dict[str, Any]
"""A `Difference` as JSON. That of a mixture also has `by_source` and `worse_sources`."""


def change_in_reward(a: Sequence[Episode], b: Sequence[Episode], weights: Mapping[str, float]) -> Change | None:
    """B against A, or None if they share no scored task. `weights` are empty for a plain run."""
    before, after = (by_source(side, lambda episode: episode.task.source_name) for side in (a, b))
    means = {name: paired_means(before[name], after[name], "reward") for name in before.keys() & after.keys()}
    if not (means := {name: sides for name, sides in means.items() if sides[0].keys() & sides[1].keys()}):
        return None
    if not weights:
        return asdict(paired(*means[None]))
    return mixed_change({name: means[name] for name in weights if name in means}, weights)


def mixed_change(means: Mapping[str, Means], weights: Mapping[str, float]) -> Change:
    """B against A on sources that each have a shared task."""
    sources = {name: asdict(paired(*sides)) | {"weight": weights[name]} for name, sides in means.items()}
    holm([*sources.values()])
    return _with_the_worse(asdict(paired(*weighted(means, weights))) | {"by_source": sources})


def weighted(means: Mapping[str, Means], weights: Mapping[str, float]) -> Means:
    """Scale the scores so that their plain mean is the weighted mean of the sources. The test of signs stays exact.

    A source of weight 0 is left out, unless there is no other.
    """
    counted = {name: weights[name] for name in means if weights[name]} or dict.fromkeys(means, 1.0)
    shared = {name: means[name][0].keys() & means[name][1].keys() for name in counted}
    tasks, total = sum(map(len, shared.values())), sum(counted.values())
    scale = {name: weight * tasks / (total * len(shared[name])) for name, weight in counted.items()}
    a, b = (
        {f"{name}/{task}": means[name][side][task] * scale[name] for name in counted for task in shared[name]}
        for side in (0, 1)
    )
    return a, b


def holm(changes: list[Change]) -> list[Change]:
    """Apply Holm's correction in place, since among many comparisons one would look significant by chance.

    Where each is of a mixture, the p-values of its sources are multiplied by the number of comparisons too.
    """
    adjusted = 0.0
    for rank, change in enumerate(sorted(changes, key=lambda change: change["p_value"])):
        adjusted = max(adjusted, (len(changes) - rank) * change["p_value"])
        _adjust(change, adjusted)
        if "by_source" in change:
            for source in change["by_source"].values():
                _adjust(source, len(changes) * source["p_value"])
            _with_the_worse(change)
    return changes


def without_verdicts(change: Change) -> Change:
    """For a comparison that would not be fair."""
    sources = {name: without_verdicts(source) for name, source in change.get("by_source", {}).items()}
    return change | {"verdict": None} | ({"by_source": sources, "worse_sources": []} if sources else {})


def headline(change: Mapping[str, Any]) -> str:
    """The verdict in words, with each source that got worse: a gain in the mean can hide a loss."""
    if not (worse := ", ".join(change.get("worse_sources", ()))):
        return str(change["verdict"])
    return (
        f"worse, on {worse}" if change["verdict"] == "worse" else f"{change['verdict']} overall, but worse on {worse}"
    )


def errors_left_out(before: int, after: int) -> str:
    """An error is no score, yet a policy can cause one, and would then be flattered."""
    return f"Episodes that ended in an error are left out of the change: {before} before, and {after} after."


def _adjust(change: Change, p_value: float) -> None:
    change |= {"p_value": min(1.0, p_value), "verdict": change["verdict"] if p_value < ALPHA else "unclear"}


def _with_the_worse(change: Change) -> Change:
    change["worse_sources"] = [name for name, source in change["by_source"].items() if source["verdict"] == "worse"]
    return change
