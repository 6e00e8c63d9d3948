"""The report's plots. Those that are final are stored with their run; a live run's folder is left to its process."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...core.seeds import content_id
from ...registry.files import store_drawn, stored_files
from ...registry.home import Home
from ...registry.metrics import read_metrics
from ...registry.runs import TRAINING_KINDS, Run
from ...reporting import plots, result_plots
from ...reporting.statistics import task_means
from .pairing import Pair, Side


@dataclass(frozen=True)
class Plot:
    title: str
    image: bytes
    wide: bool = True


def run_plots(home: Home, run: Run, results: Sequence[Side]) -> Iterator[Plot]:
    """A training run's curves, or an overview of any other's `results`."""
    if run.played_as in TRAINING_KINDS:
        metrics = read_metrics(home, run.name)
        curve = _kept(home, run, "reward.png", lambda: plots.reward_curve(run.name, metrics))
        yield Plot(f"{run.name}: reward in training, validation and test", curve, wide=False)
        panels = _kept(home, run, "training.png", lambda: plots.training_panels(run.name, metrics))
        yield Plot(f"{run.name}: the reward's parts and the training metrics", panels)
    elif results and task_means(results[0].episodes, "reward"):
        image = _kept(home, run, "results.png", lambda: result_plots.overview(run.name, results[0].episodes))
        yield Plot(f"{run.name}: its episodes", image)


def pair_plot(home: Home, pair: Pair) -> Iterator[Plot]:
    if pair.difference:
        a, b = pair.a, pair.b
        episodes = (a.episodes, b.episodes)
        image = result_plots.comparison(a.label, b.label, "reward", *pair.means, episodes, verdict=False)
        if home.writable and a.run.status == b.run.status == "done":
            store_drawn(home, b.run.name, f"against-{content_id(a.label, b.label)[:8]}.png", image)
        yield Plot(f"{b.label} against {a.label}", image)


def shared_plot(home: Home, runs: Sequence[Run]) -> Iterator[Plot]:
    metrics = {run.name: read_metrics(home, run.name) for run in runs if run.played_as in TRAINING_KINDS}
    if len(metrics) > 1:
        yield Plot("The training runs together", plots.reward_curves(metrics))


def _kept(home: Home, run: Run, name: str, draw: Callable[[], bytes]) -> bytes:
    """Draw and store a plot. Only training's are reused: it stores them whenever it ends, and other runs do not."""
    if run.status != "done":
        return draw()
    for stored in stored_files(home, run.name, "plot") if run.kind in TRAINING_KINDS else ():
        if stored.path.name == name and stored.intact():
            return stored.path.read_bytes()
    return store_drawn(home, run.name, name, draw()).read_bytes() if home.writable else draw()
