"""A finished sweep's result: how far each candidate came, and whether it differs from the winner beyond noise."""

from collections.abc import Sequence

from ...registry.checkpoints import validation_metric
from ...registry.episodes import EpisodeStore
from ...registry.files import store_drawn
from ...registry.home import Home
from ...registry.metrics import read_metrics
from ...registry.runs import Run
from ...registry.sweeps import candidates_of
from ...reporting import sweep_plot
from ...reporting.verdicts import Change, holm
from ...session.session import Result
from ..results.pairing import Side, pair_up
from .candidates import label
from .halving import Round, Scores, ranked


def standings(home: Home, sweep: Run, rounds: Sequence[Round], history: Sequence[Scores]) -> Result:
    """The candidates come best first: by the last round in which they have a score, and by their rank in it."""
    runs, chosen = candidates_of(home, sweep), sweep.settings["checkpoint"]
    metric, winner = chosen["metric_for_best_model"], runs[ranked(history)[0]]
    by_rank = (number for index in range(len(history), 0, -1) for number in ranked(history[:index]))
    rows, curves = [], []
    for number in (number for number in dict.fromkeys([*by_rank, *runs]) if number in runs):
        run, tried = runs[number], sweep.provenance["candidates"][number - 1]["tried"]
        step = max((each.step for each, scores in zip(rounds, history, strict=True) if number in scores), default=None)
        metrics = read_metrics(home, run.name)
        validations = metrics.get(validation_metric(metric), [])
        row = {"run": run.name, "settings": tried, "status": run.status, "error": run.error}
        row |= {"steps": len(metrics.get("groups", [])), "ended": (run.result or {}).get("ended"), "step": step}
        row["score"] = step and dict(validations).get(judged_at(run, step))
        row["difference"] = _difference(home, winner, run, step, metric) if step and run != winner else None
        rows.append(row)
        curves.append(sweep_plot.Curve(label(tried), validations, row))
    differences = [row["difference"] for row in rows if row["difference"]]
    for difference in differences:
        # The winner was picked by these very scores, so any pair of the candidates could have been this one.
        difference["p_value"] *= len(rows) / 2
    holm(differences)
    for row in rows:
        row["verdict"] = "best" if row["run"] == winner.name else _verdict(row, chosen["greater_is_better"])
    plot = store_drawn(home, sweep.name, "sweep.png", sweep_plot.sweep_plot(sweep.name, metric, curves))
    return {
        "run": sweep.name,
        "best": winner.name,
        "metric": metric,
        "runs": rows,
        "steps": sum(row["steps"] for row in rows),
        "steps_in_full": len(sweep.provenance["candidates"]) * rounds[-1].step,
        "winner": winner.result,
        "plots": [plot.relative_to(home.path).as_posix()],
    }


def judged_at(run: Run, step: int) -> int:
    """The step whose validation counts in the round that ends at `step`. A run that was solved has ended before."""
    return min(step, int((run.result or {}).get("steps", step)))


def _difference(home: Home, winner: Run, other: Run, step: int, metric: str) -> Change | None:
    """The other minus the winner, task by task."""
    a, b = (Side(r.name, r, EpisodeStore(home, r.name).read(judged_at(r, step), "val")) for r in (winner, other))
    return pair_up(home, a, b, metric).difference


def _verdict(row: Result, greater_is_better: bool) -> str:
    if row["status"] == "failed" or not (difference := row["difference"]):
        return "failed"
    if difference["verdict"] == "unclear":
        return "within noise"
    return "better" if (difference["delta"] > 0) == greater_is_better else "worse"
