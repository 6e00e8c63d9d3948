"""Picking episodes, for `show` and for the page."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ..core.episode import TAMPERING_KEYS
from .home import Home, to_json

Mark = Literal["success", "failure", "signal", "unscored", "cut", "patch", "tampering", "teacher"]

_FLAGS = " OR ".join(
    f"coalesce(json_extract(info, '$.{key}'), 0) NOT IN (0, '', '[]', '{{}}')" for key in TAMPERING_KEYS
)
MARKS: dict[Mark, str] = {
    "success": "graded AND success",
    "failure": "outcome = 'error' OR graded AND NOT coalesce(success, outcome = 'finished' AND reward IS NOT NULL)",
    "signal": """graded AND EXISTS (SELECT 1 FROM episode_records AS other
        WHERE (other.run, other.step, other.split, other.group_index) =
            (:run, episode_records.step, episode_records.split, episode_records.group_index)
        AND other.graded AND abs(other.reward - episode_records.reward) > 1e-9)""",
    "unscored": "graded AND reward IS NULL AND outcome != 'error'",
    "cut": "outcome NOT IN ('finished', 'error')",
    "patch": r"instr(messages || info, '\n@@ ') OR instr(messages, '<parameter=old_str>')",
    "tampering": f"CASE WHEN json_valid(info) THEN {_FLAGS} END",  # A stored NaN is not valid JSON to SQLite.
    "teacher": "teacher",
}
"""What can be said of an episode, as conditions on its row."""

_OF_TASK = """(SELECT {} FROM task_records AS task
    WHERE (task.run, task.split, task.task_id) = (:run, episode_records.split, episode_records.task_id))"""
_CONDITIONS = {
    "step": "step = :step",
    "split": "split = :split",
    "group": "group_index = :group",
    "task_id": "task_id = :task_id",
    "source": f"{_OF_TASK.format('source_name')} = :source",
    "scenario": f"{_OF_TASK.format('scenario')} = :scenario",
    "outcome": "outcome = :outcome",
    "low": "graded AND +reward >= :low",
    "high": "graded AND +reward <= :high",
}


@dataclass(frozen=True)
class Filter:
    """Picks episodes. `text` is sought in messages, errors and notes, in any case.

    `rank` takes the policy's scored ones. `low` and `high` bound the reward.
    """

    step: int | None = None
    split: str | None = None
    task_id: str | None = None
    errors: bool = False
    text: str | None = None
    rank: Literal["best", "worst"] | None = None
    source: str | None = None
    scenario: str | None = None
    group: int | None = None
    outcome: str | None = None
    mark: Mark | None = None
    low: float | None = None
    high: float | None = None


def condition(home: Home, run: str, wanted: Filter) -> tuple[str, dict[str, Any]]:
    """A WHERE for `episode_records`, and its values. A unary plus keeps SQLite from an index that would be slower."""
    where = {name: clause for name, clause in _CONDITIONS.items() if getattr(wanted, name) is not None}
    if {"step", "task_id"} <= where.keys() and "split" not in where:
        where["step"] = "+step = :step"
    if wanted.errors or wanted.outcome == "error":
        where["errors"] = "outcome = 'error'"  # Only a literal matches the partial index.
    if wanted.mark:
        where["mark"] = f"({MARKS[wanted.mark]})"
    text = (wanted.text or "").casefold()
    if text:
        home.db.create_function("mentions", 5, _mentions, deterministic=True)
        where["text"] = "mentions(messages, info, error, :text, :escaped)"
    values = vars(wanted) | {"run": run, "text": text, "escaped": to_json(text)[1:-1]}
    return " AND ".join(["run = :run", *where.values()]), values


def _mentions(messages: str, info: str, error: str | None, text: str, escaped: str) -> bool:
    if error and text in error.casefold():
        return True
    if escaped not in (messages + info).casefold():  # Most episodes end here, without being parsed.
        return False
    said = [{**message, "role": None, "images": None} for message in json.loads(messages)]
    return any(text in part.casefold() for part in _strings([said, json.loads(info)]))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
