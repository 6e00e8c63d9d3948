"""Revising which of a run's episodes succeeded."""

import json
from collections.abc import Sequence
from dataclasses import replace

from ..core.episode import Episode
from .home import Home

METRICS = [f"{prefix}{name}" for prefix in ("", "val/", "test/", "teacher/") for name in ("success", "success_all")]


def as_played(home: Home, run: str, group: Sequence[Episode]) -> list[Episode]:
    """The group with the reward and the success that its environment gave."""
    query = "SELECT sample, as_played FROM episode_records WHERE (run, step, split, group_index) = (?, ?, ?, ?)"
    rows = home.db.execute(query, [run, group[0].step, group[0].split, group[0].group])
    played = {sample: json.loads(grade) for sample, grade in rows}
    return [replace(e, reward=played[e.sample]["reward"], success=played[e.sample]["success"]) for e in group]


def store_successes(home: Home, run: str, group: Sequence[Episode]) -> None:
    with home.transaction() as db:
        db.executemany(
            """UPDATE episode_records SET success = ?1
            WHERE (run, task_id, split, step, sample) = (?2, ?3, ?4, ?5, ?6) AND success IS NOT ?1""",
            [(e.success, run, e.task.id, e.split, e.step, e.sample) for e in group],
        )


def withdraw_successes(home: Home, run: str) -> None:
    with home.transaction() as db:
        db.execute("UPDATE episode_records SET success = NULL WHERE run = ? AND success IS NOT NULL", [run])
        db.executemany("DELETE FROM metric_records WHERE run = ? AND name = ?", [(run, name) for name in METRICS])
