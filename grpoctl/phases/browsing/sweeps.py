"""A sweep's candidates as the page lists them."""

from ...registry.checkpoints import validation_metric
from ...registry.files import shown_status
from ...registry.home import Home
from ...registry.metrics import read_metric
from ...registry.runs import Run
from ...registry.sweeps import candidates_of
from ...reporting.page import Shown


def listed_candidates(home: Home, sweep: Run) -> Shown:
    """Each planned candidate with its latest validation. Once the sweep has ended, with its standing and in rank."""
    metric, begun = sweep.settings["checkpoint"]["metric_for_best_model"], candidates_of(home, sweep)
    standings = {row["run"]: row | {"rank": rank} for rank, row in enumerate((sweep.result or {}).get("runs", ()))}
    rows = []
    for number, planned in enumerate(sweep.provenance.get("candidates", ()), 1):
        row = {"number": number, "tried": planned["tried"], "status": "waiting"}
        if run := begun.get(number):
            step, score = max(read_metric(home, run.name, validation_metric(metric)).items(), default=(None, None))
            row |= {"run": run.name, "step": step, "score": score, **standings.get(run.name, {})}
            row["status"] = shown_status(home, run)
        rows.append(row)
    return {"metric": metric, "rows": sorted(rows, key=lambda row: row.get("rank", len(rows)))}
