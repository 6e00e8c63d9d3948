"""Passes over many of a run's episodes. None of them holds more than one transcript at a time.

A stored NaN is not valid JSON to SQLite, hence `json_valid`.
"""

import json
from collections.abc import Iterator
from typing import Any

from ..core.episode import Episode
from ..core.scrubbing import scrubbed, scrubbed_error
from ..core.task import Task
from .episodes import place_and_grade, truth
from .home import Home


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
