"""The report's figures and the runs' episodes, for other programs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

from ...core.mixture import metric_prefix
from ...registry.episodes import EpisodeStore
from ...registry.home import Home
from ...registry.metrics import read_metric, read_metrics
from ...registry.runs import TRAINING_KINDS, Run, lineage
from ...registry.scans import episode_rows
from ...reporting.sheets import strict_json, write_csv
from ..inspection.diagnosing import findings
from .pairing import Pair, Side, figures
from .report_results import caveats

Row = dict[str, Any]

ABOUT = ("kind", "status", "env", "model", "parent")
FIGURES = ("label", "step", "split", "episodes", "tasks", "scored", "errors", "mean_reward", "ci_low", "ci_high")
MORE_FIGURES = ("success_rate", "success_low", "success_high", "mean_tokens")
UNSCORED = ("unscored", "success_rate_all")
MIXED = ("source", "weight", "worse_sources")
AGAINST = {"baseline": "a", "delta": "delta", "delta_low": "ci_low", "delta_high": "ci_high"} | {
    key: key for key in ("p_value", "verdict", "gained", "lost")
}
EPISODE_COLUMNS = (
    *("run", "step", "split", "task_id", "scenario", "difficulty", "group", "sample", "teacher", "outcome", "reward"),
    *("success", "parts", "error", "seconds", "reply_tokens", "prompt", "reply", "source"),
)


def summary_of(home: Home, runs: Sequence[Run], results: Sequence[Sequence[Side]], pairs: Sequence[Pair]) -> Row:
    return {
        "runs": [_run(home, run, played) for run, played in zip(runs, results, strict=True)],
        "comparisons": [
            {"a": p.a.label, "b": p.b.label, "verdict": None, **(p.difference or {}), "caveats": list(caveats(p))}
            for p in pairs
        ],
    }


def write_summary(file: TextIO, suffix: str, home: Home, runs: Sequence[Run], summary: Row) -> None:
    if suffix == ".json":
        whole = [
            row | {"settings": run.settings, "metrics": read_metrics(home, run.name)}
            for run, row in zip(runs, summary["runs"], strict=True)
        ]
        file.write(strict_json(summary | {"runs": whole}, indent=2) + "\n")
    else:
        rows = list(_summary_rows(summary))
        parts = sorted({column for row in rows for column in row if column.startswith("reward/")})
        mixed = MIXED if any(run.weights for run in runs) else ()
        write_csv(file, ["run", *ABOUT, *FIGURES, *MORE_FIGURES, *AGAINST, "findings", *UNSCORED, *parts, *mixed], rows)


def write_episodes(file: TextIO, suffix: str, home: Home, runs: Sequence[Run]) -> None:
    rows = (row for run in runs for row in episode_rows(home, run.name))
    if suffix == ".jsonl":
        file.writelines(strict_json(row) + "\n" for row in rows)
    else:
        write_csv(file, EPISODE_COLUMNS, map(_with_texts, rows))


def _run(home: Home, run: Run, results: Sequence[Side]) -> Row:
    return {
        **{key: getattr(run, key) for key in ("name", *ABOUT, "created_at", "error")},
        "lineage": [ancestor.name for ancestor in lineage(home, run)],
        "stored_episodes": EpisodeStore(home, run.name).count(),
        "results": [side_figures(home, side) for side in results],
        "findings": findings(home, run),
    }


def side_figures(home: Home, side: Side) -> Row:
    """These episodes were read without their tokens, so their lengths come from the metrics."""
    found = figures(side)
    name = f"{side.split}/reply_tokens" if side.run.played_as in TRAINING_KINDS else "reply_tokens"
    for source, own in found.get("by_source", {}).items():
        own["mean_tokens"] = read_metric(home, side.run.name, metric_prefix(source) + name).get(side.step)
    place = {"label": side.label, "step": side.step, "split": side.split}
    return {**place, **found, "mean_tokens": side.mean_tokens, "caveat": side.caveat}


def _summary_rows(summary: Row) -> Iterator[Row]:
    """A row for each result and each of its sources, with the first comparison in which it is B.

    A run without results still has one.
    """
    for run in summary["runs"]:
        for result in run["results"] or [{}]:
            against: Row = next((row for row in summary["comparisons"] if row["b"] == result.get("label")), {})
            yield _summary_row(run, result, against) | {"worse_sources": "; ".join(against.get("worse_sources", ()))}
            for name, own in result.get("by_source", {}).items():
                change = against.get("by_source", {}).get(name)
                yield _summary_row(run, result | own | {"source": name}, change | {"a": against["a"]} if change else {})


def _summary_row(run: Row, result: Row, against: Row) -> Row:
    found = (finding["name"] for finding in run["findings"] if result.get("source") in (None, finding["source"]))
    parts = {f"reward/{name}": mean for name, mean in result.get("parts", {}).items()}
    about = {**run, "run": run["name"], "findings": "; ".join(dict.fromkeys(found))}
    return about | result | parts | {column: against.get(key) for column, key in AGAINST.items()}


def _with_texts(row: Mapping[str, Any]) -> Row:
    """Add the prompt's last message and the last reply, since a cell cannot hold a conversation."""
    prompt, rest = row["messages"][: row["prompt_messages"]], row["messages"][row["prompt_messages"] :]
    replies = [message["content"] for message in rest if message["role"] == "assistant"]
    return {**row, "prompt": prompt[-1]["content"] if prompt else None, "reply": replies[-1] if replies else None}
