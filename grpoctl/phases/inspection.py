"""Looking into the registry, also while runs are live. Nothing here imports a heavy library."""

from dataclasses import asdict
from typing import Any

from ..core.episode import Episode
from ..registry.episodes import EpisodeStore
from ..registry.files import stored_files
from ..registry.home import Home, home_exists, open_home
from ..registry.metrics import read_metrics
from ..registry.pushes import read_pushes
from ..registry.query import query
from ..registry.runs import Run, all_runs, get_run, lineage


def runs() -> list[dict[str, Any]]:
    """Every run, oldest first."""
    if not home_exists():
        return []
    with open_home() as home:
        return [_headline(run) for run in all_runs(home)]


def show(
    run: str,
    *,
    episodes: int = 1,
    step: int | None = None,
    split: str | None = None,
    task: str | None = None,
    errors: bool = False,
) -> dict[str, Any]:
    """A run with its settings, results and files, and the transcripts of the first `episodes` that match."""
    with open_home() as home:
        found, store = get_run(home, run), EpisodeStore(home, run)
        if found.kind == "train" and step is None and task is None and not errors and split in (None, "train"):
            step, split = store.last_step(), "train" if store.last_step() else None
        shown = store.read(step, split, task, limit=episodes, outcome="error" if errors else None)
        return {
            **_headline(found),
            "error": found.error,
            "lineage": [ancestor.name for ancestor in lineage(home, found)],
            "stored_episodes": store.count(),
            "result": found.result and with_full_paths(home, found.result),
            "metrics": read_metrics(home, run),
            "files": [{**asdict(stored), "path": str(stored.path)} for stored in stored_files(home, run)],
            "pushes": [asdict(push) for push in read_pushes(home, run)],
            "settings": found.settings,
            "provenance": found.provenance,
            "episodes": [_transcript(episode) for episode in shown],
        }


def sql(text: str) -> list[dict[str, Any]]:
    """The rows of a query that only reads."""
    with open_home() as home:
        return query(home, text)


def with_full_paths(home: Home, result: dict[str, Any]) -> dict[str, Any]:
    """The registry holds paths relative to the home, so that it can be moved."""
    if "adapter" not in result:
        return result
    plots = [str(home.path / plot) for plot in result.get("plots", [])]
    return result | {"adapter": str(home.path / result["adapter"]), "plots": plots}


def _headline(run: Run) -> dict[str, Any]:
    figures = (run.result or {}).get("test") or run.result or {}
    return {
        **{key: getattr(run, key) for key in ("name", "kind", "status", "env", "model", "parent", "parent_step")},
        "created_at": run.created_at,
        **{key: figures.get(key) for key in ("mean_reward", "success_rate", "errors")},
    }


def _transcript(episode: Episode) -> dict[str, Any]:
    keys = ("step", "split", "sample", "outcome", "parts", "info", "error", "reply_tokens", "teacher")
    return {
        "task_id": episode.task.id,
        **{key: getattr(episode, key) for key in keys},
        **{key: getattr(episode, key) if episode.graded else None for key in ("reward", "success")},
        "messages": [message.to_dict() for message in episode.messages],
    }
