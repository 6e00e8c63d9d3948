"""A run's numbers, by step and name."""

from collections import defaultdict
from collections.abc import Mapping

from .home import Home


def record_metrics(home: Home, run: str, step: int, values: Mapping[str, float], replace: bool = False) -> None:
    """Store metrics. Without `replace`, a step redone after a kill keeps its first figures, with the true timings."""
    with home.transaction() as db:
        rows = [(run, step, name, float(value)) for name, value in values.items()]
        db.executemany(f"INSERT OR {'REPLACE' if replace else 'IGNORE'} INTO metric_records VALUES (?, ?, ?, ?)", rows)


def read_metrics(home: Home, run: str, since: int = 0) -> dict[str, list[tuple[int, float]]]:
    """Each metric's (step, value) pairs, in order."""
    series = defaultdict(list)
    query = (
        "SELECT name, step, value FROM metric_records WHERE run = ? AND step >= ? AND value IS NOT NULL ORDER BY step"
    )
    for name, step, value in home.db.execute(query, [run, since]):
        series[name].append((step, value))
    return dict(series)


def metric_names(home: Home, run: str) -> list[str]:
    """The names of a run's metrics, found by hopping through the index from each to the next."""
    query = """WITH RECURSIVE names (found) AS (
            SELECT min(name) FROM metric_records WHERE run = :run
            UNION ALL
            SELECT (SELECT min(name) FROM metric_records WHERE run = :run AND name > found)
            FROM names WHERE found NOTNULL
        ) SELECT found FROM names WHERE found NOTNULL"""
    return [name for (name,) in home.db.execute(query, {"run": run})]


def read_metric(home: Home, run: str, name: str, since: int = 0) -> dict[int, float]:
    """One metric's values by step, in order."""
    query = "SELECT step, value FROM metric_records WHERE (run, name) = (?, ?) AND step >= ? AND value NOTNULL"
    return dict(home.db.execute(f"{query} ORDER BY step", [run, name, since]))


def coarse_metric(home: Home, run: str, name: str, stride: int) -> list[float]:
    """One metric's mean over each `stride` steps."""
    query = "SELECT avg(value) FROM metric_records WHERE (run, name) = (?, ?) AND value NOTNULL"
    return [mean for (mean,) in home.db.execute(f"{query} GROUP BY step / ? ORDER BY min(step)", [run, name, stride])]


def has_metric(home: Home, run: str, step: int, name: str) -> bool:
    query = "SELECT 1 FROM metric_records WHERE (run, step, name) = (?, ?, ?)"
    return home.db.execute(query, [run, step, name]).fetchone() is not None
