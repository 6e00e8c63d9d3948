"""The pictures that a report stores with finished runs. A live run's folder is left to its process."""

from collections.abc import Sequence

from ...core.seeds import content_id
from ...registry.files import store_drawn, stored_files
from ...registry.home import Home
from ...registry.metrics import read_metrics
from ...registry.runs import TRAINING_KINDS, Run
from ...reporting import plots, result_plots
from ...reporting.statistics import task_means
from .pairing import Pair, Side


def store_plots(home: Home, runs: Sequence[Run], results: Sequence[Sequence[Side]], pairs: Sequence[Pair]) -> None:
    """Store each comparison, a training run's curves if it lacks them, and an overview of a run that has neither.

    Those of a mixture are drawn for each source, since their rewards have no common scale.
    """
    compared = [pair for pair in pairs if pair.difference]
    for pair in compared:
        if pair.a.run.status == pair.b.run.status == "done":
            for part in pair.by_source.values() or [pair]:
                _store_comparison(home, part)
    paired = {side.run.name for pair in compared for side in (pair.a, pair.b)}
    for run, played in zip(runs, results, strict=True):
        if run.status != "done":
            continue
        if run.played_as in TRAINING_KINDS:
            _store_curves(home, run)
        elif played and run.name not in paired:
            for side in played[0].by_source.values() or played:
                if task_means(side.episodes, "reward"):
                    store_drawn(
                        home, run.name, _file("results", side), result_plots.overview(_title(side), side.episodes)
                    )


def _store_comparison(home: Home, pair: Pair) -> None:
    a, b = pair.a, pair.b
    image = result_plots.comparison(
        _title(a), _title(b), "reward", *pair.means, (a.episodes, b.episodes), verdict=False
    )
    store_drawn(home, b.run.name, _file(f"against-{content_id(a.label, b.label)[:8]}", b), image)


def _store_curves(home: Home, run: Run) -> None:
    intact = {stored.path.name for stored in stored_files(home, run.name, "plot") if stored.intact()}
    for name, draw in plots.curves(run.name, read_metrics(home, run.name), run.weights).items():
        if name not in intact:
            store_drawn(home, run.name, name, draw())


def _title(side: Side) -> str:
    return f"{side.label}: {side.source}" if side.source else side.label


def _file(stem: str, side: Side) -> str:
    return f"{stem}-{side.source}.png" if side.source else f"{stem}.png"
