"""How a training run ends: its start and the checkpoint that ships play the test split, and its plots are drawn."""

from collections.abc import Sequence

from ...core.task import Task
from ...registry.checkpoints import shipped_checkpoint
from ...registry.files import store_drawn
from ...registry.metrics import read_metrics
from ...registry.runs import update_run
from ...reporting import plots
from ...session.rollouts import Rollouts
from ...session.run_log import RunLog
from ...session.session import Result
from ...session.weights import Weights
from ..evaluation import as_metrics, difference_on_test, evaluate, figures_of


def final_test(run_log: RunLog, weights: Weights, rollouts: Rollouts, tasks: Sequence[Task]) -> Result:
    """Give the result, with paths relative to the home. It is stored at once, since a stalled run goes on to fail."""
    home, name, episodes = run_log.home, run_log.name, run_log.episodes
    shipped = shipped_checkpoint(home, run_log.run)
    assert shipped is not None and shipped.step is not None
    result: Result = {"checkpoint": shipped.step, "adapter": shipped.path.relative_to(home.path).as_posix()}
    if tasks:
        weights.replica.rewind()
        result["start"] = _test(run_log, rollouts, tasks, 0, "Testing the start")
        weights.load(shipped.path)  # From its files, so that the figures are those of what ships.
        result["test"] = _test(run_log, rollouts, tasks, shipped.step, f"Testing step {shipped.step}")
        if rollouts.successes.withdrawn:  # Perhaps only since the start was tested.
            result["start"] |= figures_of(tasks, episodes.by_task("test", 0), run_log.run.weights)
        result["difference"] = difference_on_test(episodes, shipped.step, run_log.run.weights)
    curves = plots.curves(name, read_metrics(home, name), run_log.run.weights)
    stored = [store_drawn(home, name, file, draw()) for file, draw in curves.items()]
    result["plots"] = [path.relative_to(home.path).as_posix() for path in stored]
    update_run(home, name, result={"run": name, **result})
    return result


def _test(run_log: RunLog, rollouts: Rollouts, tasks: Sequence[Task], step: int, stage: str) -> Result:
    figures = evaluate(run_log, rollouts, tasks, step, "test", stage)
    run_log.record(step, as_metrics(figures, "test/"), replace=True)
    return figures
