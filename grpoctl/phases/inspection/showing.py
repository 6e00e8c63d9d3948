"""Looking into the registry, also while runs are live. Nothing here imports a heavy library."""

from dataclasses import asdict, replace
from typing import Any

from ...core.episode import Episode
from ...core.errors import UsageError, unknown
from ...core.progress import OnProgress
from ...core.task import SPLITS
from ...registry.episodes import EpisodeStore
from ...registry.files import shown_status, stored_files
from ...registry.filters import Filter
from ...registry.home import Home, home_exists, open_home
from ...registry.legacy import shown_provenance
from ...registry.metrics import read_metrics
from ...registry.pushes import read_pushes
from ...registry.query import query
from ...registry.runs import Run, all_runs, get_run, lineage
from ...session.tokens import marked_tokens
from .diagnosing import findings
from .following import follow_run


def runs() -> list[dict[str, Any]]:
    """Every run, oldest first."""
    if not home_exists():
        return []
    with open_home() as home:
        return [headline(home, run) for run in all_runs(home)]


def show(
    run: str,
    *,
    episodes: int = 1,
    step: int | None = None,
    split: str | None = None,
    task: str | None = None,
    source: str | None = None,
    errors: bool = False,
    best: bool = False,
    worst: bool = False,
    search: str | None = None,
    tokens: bool = False,
    follow: bool = False,
    on_progress: OnProgress | None = None,
) -> dict[str, Any]:
    """A run with its settings, results, diagnosis and files, and the transcripts of the first `episodes` that match.

    `tokens` adds each one's tokens as text. `follow` first waits for a live run to end, and tells `on_progress`.
    """
    if best + worst + errors > 1:
        raise UsageError("--best, --worst and --errors each pick other episodes. Give one of them.")
    if split not in (None, *SPLITS):
        raise unknown("split", split or "", SPLITS)
    wanted = Filter(step, split, task, errors, search, "best" if best else "worst" if worst else None, source)
    with open_home() as home:
        if follow:
            follow_run(home, run, on_progress or (lambda _: None))
        found, store = get_run(home, run), EpisodeStore(home, run)
        if source is not None and source not in found.weights:
            raise unknown("source", source, found.weights)
        shown = list(store.find(_narrowed(wanted, found, store), episodes))
        transcripts = [_transcript(episode) for episode in shown]
        if tokens:
            for transcript, spans in zip(transcripts, marked_tokens(found, shown), strict=True):
                transcript["tokens"] = spans
        return {
            **headline(home, found),
            "error": found.error,
            "lineage": [ancestor.name for ancestor in lineage(home, found)],
            "stored_episodes": store.count(),
            "result": found.result and with_full_paths(home, found.result),
            "findings": findings(home, found),
            "metrics": read_metrics(home, run),
            "files": [{**asdict(stored), "path": str(stored.path)} for stored in stored_files(home, run)],
            "pushes": [asdict(push) for push in read_pushes(home, run)],
            "settings": found.settings,
            "provenance": shown_provenance(found.provenance),
            "episodes": transcripts,
        }


def sql(text: str) -> list[dict[str, Any]]:
    """The rows of a query that only reads."""
    with open_home() as home:
        return query(home, text)


def with_full_paths(home: Home, result: dict[str, Any]) -> dict[str, Any]:
    """Make a result's paths absolute. They are stored relative to the home, so that it can be moved."""
    plots = [str(home.path / plot) for plot in result.get("plots", [])]
    if "winner" in result:
        return result | {"winner": with_full_paths(home, result["winner"]), "plots": plots}
    if "adapter" not in result:
        return result
    return result | {"adapter": str(home.path / result["adapter"]), "plots": plots}


def _narrowed(wanted: Filter, run: Run, store: EpisodeStore) -> Filter:
    """Narrow a filter that asks for nothing else to a training run's last step, or the last that played its source."""
    if run.played_as != "train" or replace(wanted, source=None) not in (Filter(), Filter(split="train")):
        return wanted
    split = "train" if wanted.split or not wanted.source or run.weights[wanted.source] else "val"
    lasts = (replace(wanted, step=step, split=split) for step in range(store.last_step(), 0, -1))
    return next((last for last in lasts if not wanted.source or list(store.find(last, 1))), wanted)


def headline(home: Home, run: Run) -> dict[str, Any]:
    result = (run.result or {}).get("winner") or run.result or {}
    figures = result.get("test") or result
    return {
        **{key: getattr(run, key) for key in ("name", "kind", "env", "model", "parent", "parent_step")},
        "status": shown_status(home, run),
        "created_at": run.created_at,
        **{key: figures.get(key) for key in ("mean_reward", "success_rate", "success_rate_all", "errors", "unscored")},
        "worse_sources": (result.get("difference") or {}).get("worse_sources", []),
    }


def _transcript(episode: Episode) -> dict[str, Any]:
    keys = ("step", "split", "sample", "outcome", "parts", "info", "error", "reply_tokens", "teacher")
    return {
        "task_id": episode.task.id,
        "source": episode.task.source_name,
        **{key: getattr(episode, key) for key in keys},
        **{key: getattr(episode, key) if episode.graded else None for key in ("reward", "success")},
        "messages": [message.to_dict() for message in episode.messages],
    }
