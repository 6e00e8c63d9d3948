"""How far every run has come, at a cost that does not grow with the runs' length."""

from typing import Any

from .home import Home
from .runs import mark_interrupted


def pulse(home: Home) -> dict[str, dict[str, Any]]:
    """Each run's `kind`, `status`, count of `episodes`, latest `step` with metrics, and count of `metrics` at it."""
    mark_interrupted(home)
    rows = home.db.execute(
        """SELECT run, kind, status, coalesce(episodes, 0) AS episodes, step,
            (SELECT count(*) FROM metric_records AS m WHERE (m.run, m.step) = (latest.run, latest.step)) AS metrics
        FROM (
            SELECT name AS run, kind, status, (SELECT max(step) FROM metric_records WHERE run = own.name) AS step
            FROM run_records AS own
        ) AS latest LEFT JOIN episode_counts USING (run)"""
    )
    return {row["run"]: dict(row) for row in rows}
