"""Passes over many of a run's episodes. None of them holds more than one transcript at a time.

A stored NaN is not valid JSON to SQLite, hence each `json_valid`.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.episode import Episode
from ..core.scrubbing import scrubbed, scrubbed_error
from ..core.task import Task
from .episodes import place_and_grade, truth
from .home import Home


@dataclass(frozen=True)
class Outline:
    """A group, by its place and the policy's own results in it."""

    step: int
    split: str
    group: int
    task_id: str
    reward: float | None
    errors: int
    flagged: int


def outlines(home: Home, run: str, flags: Sequence[str]) -> list[Outline]:
    """A run's groups, in the order played. An episode is flagged where its `info` has one of the keys in `flags`."""
    rows = home.db.execute(
        """SELECT step, split, group_index, task_id, avg(CASE WHEN graded AND NOT teacher THEN reward END),
            sum(outcome = 'error'),
            sum(CASE WHEN json_valid(info) THEN
                EXISTS (SELECT 1 FROM json_each(info) WHERE key IN (SELECT value FROM json_each(:flags)))
            ELSE 0 END)
        FROM episode_records WHERE run = :run GROUP BY step, split, group_index ORDER BY 1, 2, 3""",
        {"run": run, "flags": json.dumps(flags)},
    )
    return [Outline(*row) for row in rows]


def bare_episodes(home: Home, run: str, place: tuple[int, str] | None = None) -> list[Episode]:
    """Episodes without messages, tokens or notes, in the order played: the run's, or those at a (step, split)."""
    rows = home.db.execute(
        f"""SELECT step, split, task_id, group_index, sample, graded, reward, success, outcome, parts, teacher,
            data, difficulty, scenario, source_name
        FROM episode_records CROSS JOIN task_records USING (run, split, task_id)
        WHERE run = ? {"AND (step, split) = (?, ?)" if place else ""} ORDER BY step, split, group_index, sample""",
        [run, *(place or ())],
    )
    tasks: dict[str, Task] = {}
    episodes = []
    for row in rows:
        if (name := row["task_id"]) not in tasks:
            labels = {column: row[column] for column in ("difficulty", "scenario", "source_name")}
            tasks[name] = Task(name, json.loads(row["data"]), **labels)
        episodes.append(Episode(tasks[name], **place_and_grade(row)))
    return episodes


def episode_rows(home: Home, run: str) -> Iterator[dict[str, Any]]:
    """Every episode with its transcript, in the order played."""
    rows = home.db.execute(
        """SELECT run, step, split, task_id, scenario, difficulty, group_index AS "group", sample, teacher, outcome,
            CASE WHEN graded THEN reward END AS reward, CASE WHEN graded THEN success END AS success, parts, error,
            info, seconds,
            (SELECT sum(json_array_length(value, '$.reply_ids'))
                FROM json_each(CASE WHEN json_valid(turns) THEN turns END)) AS reply_tokens,
            prompt_messages, messages, source_name AS source
        FROM episode_records CROSS JOIN task_records USING (run, split, task_id)
        WHERE run = ? ORDER BY step, split, group_index, sample""",
        [run],
    )
    for row in rows:
        decoded = {key: scrubbed(json.loads(row[key])) for key in ("parts", "info", "messages")}
        decoded["error"] = row["error"] and scrubbed_error(row["error"])
        yield {**row, **decoded, "teacher": bool(row["teacher"]), "success": truth(row["success"])}
