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


def has_metric(home: Home, run: str, step: int, name: str) -> bool:
    query = "SELECT 1 FROM metric_records WHERE (run, step, name) = (?, ?, ?)"
    return home.db.execute(query, [run, step, name]).fetchone() is not None
