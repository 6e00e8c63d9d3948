"""Every place where a stored run names another, or itself. `rm` and `rename` know of no other."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from .home import Home, to_json
from .runs import Run


def links(home: Home, run: Run, other: Run) -> Iterator[str]:
    """Say in which ways `run` builds on `other`."""
    for how, table, key in _references(run):
        if other.name in (ref.partition("@")[0] for ref in _listed(table.get(key))):
            yield how
    if run.parent == other.name:
        yield "builds on it"
    if _folder(home, other.name).search(to_json(run.settings)):
        yield "reads a file in its folder"
    if _in_sweep(run, other):
        yield "is one of its candidates"
    if _in_sweep(other, run) and (not run.result or run.result["best"] == other.name):
        yield "has it as its winner" if run.result else "still has it as a candidate"


def dependants(home: Home, runs: Iterable[Run], other: Run) -> list[Run]:
    """Those of `runs` that build directly on `other`."""
    return [run for run in runs if run.name != other.name and any(links(home, run, other))]


def relinked(home: Home, run: Run, old: str, new: str) -> Run:
    """The run as it must be stored once `old` is called `new`."""

    def renamed(ref: str) -> str:
        return new + ref.removeprefix(old) if ref.partition("@")[0] == old else ref

    def moved(value: Any) -> Any:
        return json.loads(_folder(home, old).sub(lambda _: _in_json(home, new), to_json(value)))

    def in_result(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: in_result(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [in_result(item, key) for item in value]
        if isinstance(value, str) and key in ("adapter", "plots"):
            return value.replace(f"runs/{old}/", f"runs/{new}/")
        return renamed(value) if isinstance(value, str) and key in ("run", "source", "best") else value

    in_a_cure = rf"(grpoctl \w+ |--adapter ){re.escape(old)}(?![\w-]|\.\w)"
    run = replace(
        run,
        **{key: moved(getattr(run, key)) for key in ("env", "model", "settings", "provenance")},
        name=renamed(run.name),
        parent=run.parent and renamed(run.parent),
        result=in_result(run.result),
        error=run.error and re.sub(in_a_cure, rf"\g<1>{new}", run.error),
    )
    for _, table, key in _references(run):
        if value := table.get(key):
            table[key] = renamed(value) if isinstance(value, str) else list(map(renamed, value))
    return run


def _references(run: Run) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The tables and keys that may hold RUN or RUN@STEP, or a list of those, each with what that means."""
    yield "uses its weights", run.settings["model"], "adapter"
    yield "learns from its episodes", run.settings["train"], "from_run"
    if run.distilled_from:
        yield "distils from it", run.settings["distill"], "source"
    yield "draws tasks by its results", run.provenance, "history_from"
    yield "holds its episodes", run.provenance, "cut_short"


def _in_sweep(candidate: Run, sweep: Run) -> bool:
    return bool(candidate.provenance.get("sweep", {}).get("owner") == sweep.owner)


def _listed(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def _folder(home: Home, name: str) -> re.Pattern[str]:
    """Finds the path of a run's folder in JSON."""
    return re.compile(rf"{re.escape(_in_json(home, name))}(?![\w.-])")


def _in_json(home: Home, name: str) -> str:
    return to_json(str(home.folder(name)))[1:-1]
