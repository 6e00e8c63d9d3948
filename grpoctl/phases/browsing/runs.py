"""Runs as the page lists them, with their curves and settings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...core.settings import Settings
from ...registry.home import Home
from ...registry.metrics import coarse_metric, metric_names, read_metric
from ...registry.pulse import pulse
from ...registry.runs import TRAINING_KINDS, Run, all_runs, lineage
from ...registry.sweeps import candidates_of
from ...reporting.page import Shown
from ...reporting.plots import PANELS
from ...reporting.sheets import strict_json
from ..inspection.showing import headline

SPARK_POINTS = 40
METRIC = re.compile(r"(?:source/(?P<source>[\w-]+)/)?(?:(?P<split>val|test)/)?(?P<metric>.*)", re.DOTALL)
OF_SOURCE = re.compile(r"^mix\.[\w-]+\.")
TITLES = {
    "reward": "Reward",
    "uniform/reward": "Reward of uniformly drawn groups",
    "success": "Success rate",
    "errors": "Errors",
    "unscored": "Unscored episodes",
    **PANELS,
}
"""The metrics that are drawn at once, in this order. So are the reward's parts."""


def listed_runs(home: Home, runs: Sequence[Run]) -> list[Shown]:
    """A candidate names its `sweep`, and a sweep its `best`. One that was removed a moment ago is left out."""
    progress = pulse(home)
    sweeps = {run.owner: run.name for run in all_runs(home) if run.kind == "sweep"} if any(map(_sweep, runs)) else {}
    listed = (run for run in runs if run.name in progress)
    return [_listed(home, run, progress[run.name]) | {"sweep": sweeps.get(_sweep(run))} for run in listed]


def _sweep(run: Run) -> str:
    return str(run.provenance.get("sweep", {}).get("owner", ""))


def _listed(home: Home, run: Run, progress: Shown) -> Shown:
    training = run.played_as in TRAINING_KINDS
    stride, trend = 1 + (progress["step"] or 0) // SPARK_POINTS, "reward" if run.played_as == "train" else "loss"
    return {
        **progress,
        **headline(home, run),
        "error": run.error,
        "steps": run.settings["train"]["steps"] if training else None,
        "trend": {"metric": trend, "values": coarse_metric(home, run.name, trend, stride) if training else []},
        "validation": max(read_metric(home, run.name, "val/reward").items(), default=None),
        "best": (run.result or {}).get("best"),
        "sources": list(run.weights),
        "shuffled": run.settings["reward"]["shuffle"],
        "lineage": [{"name": each.name, "parent_step": each.parent_step} for each in lineage(home, run)],
    }


def curves(home: Home, runs: Sequence[Run], since: Mapping[str, int] | None = None, rest: bool = False) -> list[Shown]:
    """The main metrics of each training run from its step in `since` on, or with `rest` all its others.

    A sweep stands for its candidates, whose lines have their number as `candidate`.
    """
    drawn: dict[str, int | None] = {}
    for run in runs:
        if run.kind == "sweep":
            drawn |= {candidate.name: number for number, candidate in candidates_of(home, run).items()}
        elif run.played_as in TRAINING_KINDS:
            drawn[run.name] = None
    return [
        line | {"candidate": number}
        for name, number in drawn.items()
        for line in _lines(home, name, (since or {}).get(name, 0), rest)
    ]


def _lines(home: Home, run: str, since: int, rest: bool) -> Iterator[Shown]:
    for name in metric_names(home, run):
        named = METRIC.fullmatch(name)
        assert named
        metric, split = named["metric"], named["split"] or "train"
        part = metric.startswith("reward/") and f"Part: {metric.removeprefix('reward/')}"
        main = bool(part) or metric in TITLES or (metric in ("ci_low", "ci_high") and split != "train")
        if main != rest and (values := read_metric(home, run, name, since)):
            rank = list(TITLES).index(metric) if metric in TITLES else 2.5
            about = {"run": run, "source": named["source"], "split": split, "metric": metric, "rank": rank}
            yield about | {"title": part or TITLES.get(metric, metric), "x": list(values), "y": list(values.values())}


def settings_table(runs: Sequence[Run]) -> Shown:
    """A row for each setting. A run alone is set against the defaults, and so is each source of a mixture."""
    columns = {run.name: dict(_flat(run.settings)) for run in runs}
    if len(runs) == 1:
        defaults = dict(_flat(Settings().model_dump()))
        of_sources = {key: defaults.get(OF_SOURCE.sub("", key), "") for key in columns[runs[0].name]}
        columns = {"our default": defaults | of_sources, **columns}
    keys = dict.fromkeys(key for column in columns.values() for key in column)
    return {
        "columns": list(columns),
        "rows": [[key, *(each.get(key, "") for each in columns.values())] for key in keys],
    }


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Settings as dotted keys and text. `layers.flatten` would refuse a key that this release does not know."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is None or isinstance(value, str):
            yield prefix + name, value or ""
        else:
            yield prefix + name, strict_json(value).removesuffix(".0")
