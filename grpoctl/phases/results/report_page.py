"""Gathering what the report's page shows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...core.settings import Settings
from ...registry.episodes import EpisodeStore
from ...registry.home import Home
from ...registry.runs import Run, lineage, now
from ...reporting.differences import change
from ...reporting.page import render_page
from ...reporting.sheets import strict_json
from .pairing import Pair, Side
from .report_groups import Place, browser_groups
from .report_plots import pair_plot, run_plots, shared_plot

TRANSCRIPT_BYTES = 6_000_000
LISTED_TASKS = 25
EXCERPT = 160


def report_page(
    home: Home,
    runs: Sequence[Run],
    results: Sequence[Sequence[Side]],
    pairs: Sequence[Pair],
    summary: Mapping[str, Any],
    episodes: int,
    tokens: bool,
) -> str:
    """The report's HTML. The runs share the budget for transcripts equally."""
    plots = list(shared_plot(home, runs))
    compared = {side.run.name for pair in pairs if pair.difference for side in (pair.a, pair.b)}
    groups, described = [], []
    for place, (run, played, figures) in enumerate(zip(runs, results, summary["runs"], strict=True)):
        share = (episodes + len(runs) - 1 - place) // len(runs)
        shown, total = browser_groups(home, run, _wanted(run, pairs), share, TRANSCRIPT_BYTES // len(runs), tokens)
        groups += shown
        plots += run_plots(home, run, [] if run.name in compared else played)
        more = {"ancestors": lineage(home, run), "shuffled": run.settings["reward"]["shuffle"]}
        described.append({**figures, **more, "groups": total, "shown_groups": len(shown)})
    plots += [plot for pair in pairs for plot in pair_plot(home, pair)]
    browsable = {group["task"] for group in groups}
    return render_page(
        {
            "runs": described,
            "comparisons": summary["comparisons"],
            "changes": [_changes(home, pair, browsable) for pair in pairs if pair.difference],
            "plots": plots,
            "settings": _settings(runs),
            "groups": groups,
            "made_at": now(),
        }
    )


def _moved(pair: Pair) -> tuple[list[str], list[str]]:
    """The tasks gained and those lost, the largest change first."""
    a, b = pair.means
    changes = {task: change(a[task], b[task]) for task in a if task in b}
    ranked = sorted(changes, key=lambda task: -abs(changes[task]))
    return [task for task in ranked if changes[task] > 0], [task for task in ranked if changes[task] < 0]


def _wanted(run: Run, pairs: Sequence[Pair]) -> list[Place]:
    """Both sides of the tasks that are listed, losses before gains of the same rank."""
    ranked = [
        (rank, (side.step, side.split, task))
        for pair in pairs
        for tasks in reversed(_moved(pair))
        for rank, task in enumerate(tasks[:LISTED_TASKS])
        for side in (pair.a, pair.b)
        if side.run.name == run.name
    ]
    return [place for _, place in sorted(ranked, key=lambda item: item[0])]


def _changes(home: Home, pair: Pair, browsable: set[str]) -> dict[str, Any]:
    def row(task: str) -> dict[str, Any]:
        scores = {"a": pair.means[0][task], "b": pair.means[1][task]}
        return {"task": task, **scores, "prompt": _excerpt(home, pair.b, task), "browsable": task in browsable}

    lists = zip(("gained", "lost"), _moved(pair), strict=True)
    return {
        "a": pair.a.label,
        "b": pair.b.label,
        "lists": [
            {"name": name, "count": len(tasks), "rows": [*map(row, tasks[:LISTED_TASKS])]} for name, tasks in lists
        ],
    }


def _excerpt(home: Home, played: Side, task: str) -> str:
    episodes = EpisodeStore(home, played.run.name).read(played.step, played.split, task, limit=1)
    asked = [message.content for e in episodes for message in e.messages[: e.prompt_messages] if message.role == "user"]
    text = " ".join("".join(asked[-1:]).split())
    return text if len(text) <= EXCERPT else f"{text[: EXCERPT // 2]} … {text[-EXCERPT // 2 :]}"


def _settings(runs: Sequence[Run]) -> dict[str, Any]:
    """A row for each setting. A run alone is set against the defaults."""
    columns = {run.name: dict(_flat(run.settings)) for run in runs}
    if len(runs) == 1:
        columns = {"our default": dict(_flat(Settings().model_dump())), **columns}
    keys = dict.fromkeys(key for column in columns.values() for key in column)
    rows = {key: [column.get(key, "") for column in columns.values()] for key in keys}
    return {
        "columns": list(columns),
        "different": {key: values for key, values in rows.items() if len(set(values)) > 1},
        "same": {key: values[0] for key, values in rows.items() if len(set(values)) == 1},
    }


def _flat(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Settings as dotted keys and text. `layers.flatten` would refuse a key that this release does not know."""
    for section, values in settings.items():
        for name, value in values.items():
            yield f"{section}.{name}", "" if value is None else value if isinstance(value, str) else strict_json(value)
