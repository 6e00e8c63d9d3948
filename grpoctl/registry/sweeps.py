"""A sweep is a run without episodes. Its candidates are `train` runs, which know it by its owner and not its name."""

from ..core.errors import UsageError
from .home import Home
from .runs import Run, all_runs


def candidates_of(home: Home, sweep: Run) -> dict[int, Run]:
    """Those that have begun, by their numbers, which count from 1."""
    places = ((run.provenance.get("sweep", {}), run) for run in all_runs(home))
    return {place["number"]: run for place, run in places if place.get("owner") == sweep.owner}


def refuse_sweep(run: Run) -> None:
    """For whatever needs a run's weights or episodes."""
    if run.kind == "sweep":
        cure = f"Name its winner, {run.result['best']}." if run.result else f"Finish it: grpoctl resume {run.name}"
        raise UsageError(f"{run.name} is a sweep, whose weights and episodes are its candidates'. {cure}")


def copy_first_validation(home: Home, source: str, target: str) -> None:
    """Copy rows and not `Episode`s, which lack the grade that each was played with."""
    with home.transaction() as db:
        for table, rows in {"task_records": "split = 'val'", "episode_records": "split = 'val' AND step = 0"}.items():
            names = (row["name"] for row in db.execute(f"PRAGMA table_info({table})"))
            columns = ", ".join(name for name in names if name not in ("id", "run"))
            db.execute(
                f"INSERT OR IGNORE INTO {table} (run, {columns}) SELECT ?, {columns} FROM {table}"
                f" WHERE run = ? AND {rows} ORDER BY rowid",
                [target, source],
            )
