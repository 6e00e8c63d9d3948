"""Finding a run's groups, without reading their transcripts."""

from dataclasses import dataclass
from typing import Any, Literal

from .episodes import EpisodeStore
from .filters import MARKS, Filter, Mark, condition
from .home import Home

Order = Literal["played", "latest", "best", "worst"]

ORDERS: dict[Order, str] = {
    "played": "1, 2, 3",
    "latest": "1 DESC, 2 DESC, 3 DESC",
    "best": "mean DESC, 1, 2, 3",
    "worst": "mean NULLS LAST, 1, 2, 3",
}
BY_TASK = "sqlite_autoindex_episode_records_1"
"""SQLite's name for the index behind the table's UNIQUE, which begins with the run and the task."""


@dataclass(frozen=True)
class Outline:
    """A group's place, how many of its episodes were picked, and the mean reward of the policy's own among those."""

    step: int
    split: str
    group: int
    task: str
    matched: int
    reward: float | None


def outlines(
    home: Home, run: str, wanted: Filter, order: Order = "played", limit: int = -1, offset: int = 0
) -> list[Outline]:
    """The groups that have a matching episode."""
    where, values = condition(home, run, wanted)
    rows = home.db.execute(
        f"""SELECT step, split, group_index, task_id, count(*),
            avg(CASE WHEN graded AND NOT teacher THEN reward END) AS mean
        FROM {_table(wanted)} WHERE {where} GROUP BY 1, 2, 3 ORDER BY {ORDERS[order]} LIMIT :limit OFFSET :offset""",
        values | {"limit": limit, "offset": offset},
    )
    return [Outline(*row) for row in rows]


def count_episodes(home: Home, run: str, wanted: Filter) -> int:
    if wanted == Filter():
        return EpisodeStore(home, run).count()
    where, values = condition(home, run, wanted)
    return int(home.db.execute(f"SELECT count(*) FROM {_table(wanted)} WHERE {where}", values).fetchone()[0])


def grades(home: Home, run: str, group: Outline, wanted: Filter, limit: int = -1) -> list[dict[str, Any]]:
    """The `sample`, `reward`, `outcome` and `marks` of a group's members, and whether each is `matching`."""
    where, values = condition(home, run, wanted)
    rows = home.db.execute(
        f"""SELECT sample, CASE WHEN graded THEN reward END, outcome, {where}, {", ".join(MARKS.values())}
        FROM episode_records WHERE (run, step, split, group_index) = (:run, :at_step, :at_split, :at_group)
        ORDER BY sample LIMIT :limit""",
        values | {"at_step": group.step, "at_split": group.split, "at_group": group.group, "limit": limit},
    )
    return [
        {"sample": sample, "reward": reward, "outcome": outcome, "matching": bool(matching), "marks": _marks(held)}
        for sample, reward, outcome, matching, *held in rows
    ]


def _table(wanted: Filter) -> str:
    """For one task or for errors, SQLite would rather read the whole run from the index that holds the grades."""
    if wanted.task_id is not None:
        return f"episode_records INDEXED BY {BY_TASK}"
    if wanted.errors or wanted.outcome == "error":
        return "episode_records INDEXED BY episodes_in_error"
    return "episode_records"


def _marks(held: list[int | None]) -> list[Mark]:
    return [mark for mark, holds in zip(MARKS, held, strict=True) if holds]
