"""A run's episodes and their tasks. Text is scrubbed on its way in, and again on its way out, for homes of 0.1.0."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from ..core.episode import Episode, Turn
from ..core.progress import log
from ..core.scrubbing import SCRUBBED, scrubbed, scrubbed_error
from ..core.task import Split, Task
from .filters import Filter, condition
from .home import Home, to_json
from .images import store_images, stored_message

GRADE = ("graded", "reward", "success", "outcome", "parts", "error", "info")
ORDER = "step, split, group_index, sample"
ADD_TASK = "INSERT OR IGNORE INTO task_records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"


class EpisodeStore:
    def __init__(self, home: Home, run: str) -> None:
        self._home, self._run = home, run
        self._warned = False

    def add(self, *episodes: Episode) -> None:
        """Store episodes as they ended. One that is already there stays as it is."""
        store_images(self._home, episodes)
        with self._home.transaction() as db:
            for episode in episodes:
                task, data = episode.task, to_json(scrubbed(dict(episode.task.data)))
                about = (task.id, data, str(task.seed), task.difficulty, task.scenario, scrubbed(task.source))
                db.execute(ADD_TASK, (self._run, episode.split, *about, task.source_name))
                grade = _grade(episode)
                row = self._key(episode) | grade | {"as_played": to_json(grade)} | _transcript(episode)
                self._warn_of_secrets(data, row["messages"])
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

    def set_advantages(self, step: int, advantages: Mapping[tuple[int, int], float]) -> None:
        """Store the advantages that a step's update used, by (group, sample), in place of any that the step had."""
        update = "UPDATE episode_records SET advantage = ? WHERE (run, step, split) = (?, ?, 'train')"
        with self._home.transaction() as db:
            db.execute(f"{update} AND advantage IS NOT NULL", [None, self._run, step])
            rows = [(float(value), self._run, step, *member) for member, value in advantages.items()]
            db.executemany(f"{update} AND (group_index, sample) = (?, ?)", rows)

    def advantages(self, step: int) -> dict[tuple[int, int], float]:
        """The advantages that a step's update used, by (group, sample). Release 0.1.0 stored none."""
        query = """SELECT group_index, sample, advantage FROM episode_records
            WHERE (run, step, split) = (?, ?, 'train') AND advantage IS NOT NULL"""
        return {(group, sample): value for group, sample, value in self._home.db.execute(query, [self._run, step])}

    def reopen_errors(self, step: int, split: str) -> None:
        """Let a pass try its errors again: play what failed in play, and only grade what failed in grading."""
        errors = "(run, step, split) = (?, ?, ?) AND outcome = 'error'"
        restore = ", ".join(f"{column} = json_extract(as_played, '$.{column}')" for column in GRADE)
        with self._home.transaction() as db:
            db.execute(f"UPDATE episode_records SET {restore} WHERE {errors}", [self._run, step, split])
            db.execute(f"DELETE FROM episode_records WHERE {errors}", [self._run, step, split])

    def read(
        self, step: int | None = None, split: str | None = None, task_id: str | None = None, limit: int | None = None
    ) -> list[Episode]:
        """The matching episodes, in the order of step, group and sample."""
        return list(self.find(Filter(step, split, task_id), limit))

    def find(self, wanted: Filter, limit: int | None = None) -> Iterator[Episode]:
        """Yield the matching episodes, by rank or else in order. Finish with them before writing to the registry."""
        where, values = condition(self._home, self._run, wanted)
        # A unary plus keeps SQLite from an index that saves a sort but reads the whole run.
        order = ORDER if wanted.task_id is None else "+step, +split, +group_index, +sample"
        if wanted.rank:
            column = "reward" if wanted.task_id is None and wanted.step is None else "+reward"
            where += f" AND graded AND NOT teacher AND {column} IS NOT NULL"
            order = f"{column} DESC, id DESC" if wanted.rank == "best" else f"{column}, id"
        return map(_episode, self._rows(where, order, values, limit))

    def by_task(self, split: str, step: int | None = None) -> Iterator[list[Episode]]:
        """The policy's own episodes, one task at a time."""
        where = "run = :run AND +split = :split AND +step = coalesce(:step, step) AND NOT teacher"
        rows = self._rows(where, "task_id, split, step, sample", {"run": self._run, "split": split, "step": step})
        return (list(episodes) for _, episodes in groupby(map(_episode, rows), lambda episode: episode.task.id))

    def places(self) -> list[tuple[int, Split, int]]:
        """The step, split and index of every group, in order."""
        query = "SELECT DISTINCT step, split, group_index FROM episode_records WHERE run = ? ORDER BY 1, 2, 3"
        return [tuple(row) for row in self._home.db.execute(query, [self._run])]

    def group(self, step: int, split: str, index: int, as_played: bool = False) -> list[Episode]:
        """One group's episodes. With `as_played`, as they were first stored: before any reward function or judge."""
        where = "(run, step, split, group_index) = (:run, :step, :split, :index)"
        rows = self._rows(where, ORDER, {"run": self._run, "step": step, "split": split, "index": index})
        return [_episode({**row, **json.loads(row["as_played"])} if as_played else row) for row in rows]

    def count(self) -> int:
        row = self._home.db.execute("SELECT episodes FROM episode_counts WHERE run = ?", [self._run]).fetchone()
        return int(row[0]) if row else 0

    def last_step(self) -> int:
        query = "SELECT coalesce(max(step), 0) FROM episode_records WHERE run = ?"
        return int(self._home.db.execute(query, [self._run]).fetchone()[0])

    def task_ids(self, split: str) -> set[str]:
        """The ids as their environments gave them, without a source's name."""
        query = "SELECT task_id, source_name FROM task_records WHERE run = ? AND split = ?"
        return {Task(id_, source_name=name).own.id for id_, name in self._home.db.execute(query, [self._run, split])}

    def tasks(self, split: str) -> list[Task]:
        query = "SELECT * FROM task_records WHERE run = ? AND split = ? ORDER BY rowid"
        return [_task(row) for row in self._home.db.execute(query, [self._run, split])]

    def _warn_of_secrets(self, *stored: str) -> None:
        if not self._warned and any(SCRUBBED in text for text in stored):
            self._warned = True
            log.warning(
                f"A secret stands in an episode's messages or task. It is stored as {SCRUBBED}, which is what rescore "
                "and sft read. If a model saw it, though, its token ids still spell it, and training may teach it."
            )

    def _rows(self, where: str, order: str, values: dict[str, Any], limit: int | None = None) -> Iterator[Any]:
        # CROSS JOIN keeps the episodes as the outer loop, so that their index gives the order.
        return self._home.db.execute(
            f"""SELECT * FROM episode_records CROSS JOIN task_records USING (run, split, task_id)
            WHERE {where} ORDER BY {order} LIMIT :limit""",
            values | {"limit": -1 if limit is None else limit},
        )

    def _key(self, episode: Episode) -> dict[str, Any]:
        place = {"step": episode.step, "split": episode.split, "task_id": episode.task.id, "sample": episode.sample}
        return {"run": self._run, **place}


def _grade(episode: Episode) -> dict[str, Any]:
    values = {column: getattr(episode, column) for column in GRADE}
    error = episode.error and scrubbed_error(episode.error).encode(errors="backslashreplace").decode()
    info = to_json(scrubbed(dict(episode.info)))
    return values | {"parts": to_json(dict(episode.parts)), "info": info, "error": error}


def _transcript(episode: Episode) -> dict[str, Any]:
    return {
        "group_index": episode.group,
        "seconds": episode.seconds,
        "teacher": episode.teacher,
        "prompt_messages": episode.prompt_messages,
        "restarts": to_json(episode.restarts),
        "messages": to_json(scrubbed([message.to_dict() for message in episode.messages])),
        "turns": to_json([vars(turn) for turn in episode.turns]),
    }


def _task(row: Any) -> Task:
    data = scrubbed(json.loads(row["data"]))
    labels = (row[column] for column in ("difficulty", "scenario", "source", "source_name"))
    return Task(row["task_id"], data, int(row["seed"]), *labels)


def place_and_grade(row: Any) -> dict[str, Any]:
    """The fields of an `Episode` that need none of its text."""
    return {
        **{key: row[key] for key in ("step", "split", "sample", "outcome", "reward")},
        **{key: truth(row[key]) for key in ("success", "graded", "teacher")},
        "group": row["group_index"],
        "parts": json.loads(row["parts"]),
    }


def truth(value: int | None) -> bool | None:
    return None if value is None else bool(value)


def _episode(row: Any) -> Episode:
    return Episode(
        task=_task(row),
        **place_and_grade(row),
        messages=tuple(map(stored_message, scrubbed(json.loads(row["messages"])))),
        turns=tuple(
            Turn(tuple(turn["prompt_ids"]), tuple(turn["reply_ids"]), tuple(turn["logprobs"]), turn["restart"])
            for turn in json.loads(row["turns"])
        ),
        info=scrubbed(json.loads(row["info"])),
        error=row["error"] and scrubbed_error(row["error"]),
        prompt_messages=row["prompt_messages"],
        restarts=tuple(json.loads(row["restarts"])),
        seconds=row["seconds"],
    )
