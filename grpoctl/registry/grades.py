"""Reading how episodes ended, and revising which succeeded, without their transcripts."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ..core.episode import Episode
from ..core.mixture import Name, metric_prefix
from ..core.scrubbing import scrubbed_error
from ..core.task import Task
from .episodes import place_and_grade
from .home import Home

METRICS = [f"{prefix}{name}" for prefix in ("", "val/", "test/", "teacher/") for name in ("success", "success_all")]
METRICS += ["uniform/success"]


def first_episodes(home: Home, run: str, step: int, split: str, limit: int, source: str | None = None) -> list[Episode]:
    """The policy's first episodes in one pass, with no reward until graded. By the index, so only `limit` are read."""
    rows = home.db.execute(
        """SELECT step, split, task_id, group_index, sample, graded, outcome, parts, teacher, error, info, source_name,
            CASE WHEN graded THEN reward END AS reward, CASE WHEN graded THEN success END AS success
        FROM episode_records CROSS JOIN task_records USING (run, split, task_id)
        WHERE (run, step, split) = (?1, ?2, ?3) AND NOT teacher AND (?5 IS NULL OR source_name = ?5)
        ORDER BY group_index, sample LIMIT ?4""",
        [run, step, split, limit, source],
    )
    return list(map(_with_notes, rows))


def group_rewards(home: Home, run: str, step: int, split: str) -> Iterator[tuple[str, list[float]]]:
    """The task of each group in one pass, in order, with the rewards of those of its episodes that have one."""
    query = """SELECT group_index, task_id, CASE WHEN graded THEN reward END FROM episode_records
        WHERE (run, step, split) = (?, ?, ?) ORDER BY group_index, sample"""
    for (_, task_id), rows in groupby(home.db.execute(query, [run, step, split]), lambda row: row[:2]):
        yield task_id, [reward for _, _, reward in rows if reward is not None]


def count_unscored(home: Home, run: str) -> int:
    """Count the policy's own episodes, in every pass, that have neither a reward nor an error."""
    query = """SELECT count(*) FROM episode_records
        WHERE run = ? AND graded AND NOT teacher AND reward IS NULL AND outcome != 'error'"""
    return int(home.db.execute(query, [run]).fetchone()[0])


def last_pass(home: Home, run: str) -> tuple[int, str] | None:
    """The highest step that has episodes, with one of its splits."""
    query = "SELECT step, split FROM episode_records WHERE run = ? ORDER BY step DESC, split DESC LIMIT 1"
    row = home.db.execute(query, [run]).fetchone()
    return (row["step"], row["split"]) if row else None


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


def success_metrics(source: Name) -> set[str]:
    """The metrics that rest on a source's successes: its own, and those of the whole run."""
    return {prefix + name for prefix in ("", metric_prefix(source)) for name in METRICS}


def withdraw_successes(home: Home, run: str, source: Name) -> None:
    with home.transaction() as db:
        db.execute(
            """UPDATE episode_records SET success = NULL WHERE run = ?1 AND success IS NOT NULL
            AND task_id IN (SELECT task_id FROM task_records WHERE run = ?1 AND source_name IS ?2)""",
            [run, source],
        )
        rows = [(run, name) for name in success_metrics(source)]
        db.executemany("DELETE FROM metric_records WHERE run = ? AND name = ?", rows)


def reward_span(home: Home, run: str, source: str, steps: Iterable[int]) -> float:
    """How far apart a source's lowest and highest rewards lie, in the validations of these steps."""
    query = """SELECT max(reward) - min(reward) FROM episode_records CROSS JOIN task_records USING (run, split, task_id)
        WHERE run = ? AND step IN (SELECT value FROM json_each(?)) AND split = 'val' AND graded AND source_name = ?"""
    return float(home.db.execute(query, [run, json.dumps([*steps]), source]).fetchone()[0] or 0.0)


def _with_notes(row: Any) -> Episode:
    error = row["error"] and scrubbed_error(row["error"])
    task = Task(row["task_id"], source_name=row["source_name"])
    return Episode(task, **place_and_grade(row), error=error, info=json.loads(row["info"]))
