"""A run's episodes and their tasks."""

import json
from collections.abc import Iterable
from typing import Any

from ..core.episode import Episode, Turn
from ..core.messages import Message
from ..core.task import Task
from .home import Home, to_json

GRADE = ("graded", "reward", "success", "outcome", "parts", "error", "info")


class EpisodeStore:
    def __init__(self, home: Home, run: str) -> None:
        self._home, self._run = home, run

    def add(self, *episodes: Episode) -> None:
        """Store episodes as they ended. One that is already there stays as it is."""
        with self._home.transaction() as db:
            for episode in episodes:
                task, data = episode.task, to_json(dict(episode.task.data))
                db.execute(
                    "INSERT OR IGNORE INTO task_records VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                    (
                        self._run,
                        episode.split,
                        task.id,
                        data,
                        str(task.seed),
                        task.difficulty,
                        task.scenario,
                        task.source,
                    ),
                )
                row = self._key(episode) | _grade(episode) | _transcript(episode)
                db.execute(
                    f"INSERT INTO episode_records ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
                    " ON CONFLICT DO NOTHING",
                    [*row.values()],
                )

    def grade(self, episodes: Iterable[Episode]) -> None:
        """Store the grades of a group, all or none."""
        if rows := [self._key(episode) | _grade(episode) for episode in episodes]:
            with self._home.transaction() as db:
                db.executemany(
                    f"""UPDATE episode_records SET {", ".join(f"{column} = :{column}" for column in GRADE)}
                    WHERE (run, step, split, task_id, sample) = (:run, :step, :split, :task_id, :sample)""",
                    rows,
                )

    def reopen_errors(self, step: int, split: str) -> None:
        """Let a pass try its errors again: play what failed in play, and only grade what failed in grading."""
        errors = "(run, step, split, outcome) = (?, ?, ?, 'error')"
        restore = ", ".join(f"{column} = json_extract(as_played, '$.{column}')" for column in GRADE)
        with self._home.transaction() as db:
            db.execute(f"UPDATE episode_records SET {restore} WHERE {errors}", [self._run, step, split])
            db.execute(f"DELETE FROM episode_records WHERE {errors}", [self._run, step, split])

    def read(
        self,
        step: int | None = None,
        split: str | None = None,
        task_id: str | None = None,
        outcome: str | None = None,
        limit: int | None = None,
    ) -> list[Episode]:
        """In the order of step, group and sample."""
        filters = {"run": self._run, "step": step, "split": split, "task_id": task_id, "outcome": outcome}
        filters = {column: value for column, value in filters.items() if value is not None}
        rows = self._home.db.execute(
            f"""SELECT * FROM episode_records JOIN task_records USING (run, split, task_id)
            WHERE {" AND ".join(f"{column} = :{column}" for column in filters)}
            ORDER BY step, split, group_index, sample LIMIT :limit""",
            filters | {"limit": -1 if limit is None else limit},
        )
        return [_episode(row) for row in rows]

    def count(self) -> int:
        return int(
            self._home.db.execute("SELECT count(*) FROM episode_records WHERE run = ?", [self._run]).fetchone()[0]
        )

    def last_step(self) -> int:
        query = "SELECT coalesce(max(step), 0) FROM episode_records WHERE run = ?"
        return int(self._home.db.execute(query, [self._run]).fetchone()[0])

    def task_ids(self, split: str) -> set[str]:
        query = "SELECT task_id FROM task_records WHERE run = ? AND split = ?"
        return {row[0] for row in self._home.db.execute(query, [self._run, split])}

    def _key(self, episode: Episode) -> dict[str, Any]:
        place = {"step": episode.step, "split": episode.split, "task_id": episode.task.id, "sample": episode.sample}
        return {"run": self._run, **place}


def _grade(episode: Episode) -> dict[str, Any]:
    values = {column: getattr(episode, column) for column in GRADE}
    error = episode.error and episode.error.encode(errors="backslashreplace").decode()
    return values | {"parts": to_json(dict(episode.parts)), "info": to_json(dict(episode.info)), "error": error}


def _transcript(episode: Episode) -> dict[str, Any]:
    return {
        "group_index": episode.group,
        "as_played": to_json(_grade(episode)),
        "seconds": episode.seconds,
        "teacher": episode.teacher,
        "prompt_messages": episode.prompt_messages,
        "restarts": to_json(episode.restarts),
        "messages": to_json([message.to_dict() for message in episode.messages]),
        "turns": to_json([vars(turn) for turn in episode.turns]),
    }


def _episode(row: Any) -> Episode:
    data = json.loads(row["data"])
    return Episode(
        task=Task(row["task_id"], data, int(row["seed"]), row["difficulty"], row["scenario"], row["source"]),
        step=row["step"],
        split=row["split"],
        group=row["group_index"],
        sample=row["sample"],
        messages=tuple(map(Message.of, json.loads(row["messages"]))),
        turns=tuple(
            Turn(tuple(turn["prompt_ids"]), tuple(turn["reply_ids"]), tuple(turn["logprobs"]), turn["restart"])
            for turn in json.loads(row["turns"])
        ),
        outcome=row["outcome"],
        reward=row["reward"],
        parts=json.loads(row["parts"]),
        success=None if row["success"] is None else bool(row["success"]),
        info=json.loads(row["info"]),
        error=row["error"],
        graded=bool(row["graded"]),
        prompt_messages=row["prompt_messages"],
        restarts=tuple(json.loads(row["restarts"])),
        seconds=row["seconds"],
        teacher=bool(row["teacher"]),
    )
