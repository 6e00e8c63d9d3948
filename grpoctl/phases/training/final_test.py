"""How a training run ends: its start and the checkpoint that ships play the test split, and its plots are drawn."""

from collections.abc import Sequence
from dataclasses import asdict

from ...core.task import Task
from ...registry.checkpoints import shipped_checkpoint
from ...registry.files import store_plot
from ...registry.metrics import read_metrics
from ...registry.runs import update_run
from ...reporting import plots
from ...reporting.differences import paired
from ...reporting.statistics import paired_means
from ...session.session import Result, Session
from ..evaluation import as_metrics, evaluate, figures_of


def final_test(session: Session, tasks: Sequence[Task]) -> Result:
    """Paths in the result are relative to the home. It is stored at once, since a stalled run goes on to fail."""
    home, name, episodes = session.home, session.run.name, session.episodes
    shipped = shipped_checkpoint(home, session.run)
    assert shipped is not None and shipped.step is not None and session.policy is not None
    result: Result = {"checkpoint": shipped.step, "adapter": shipped.path.relative_to(home.path).as_posix()}
    if tasks:
        session.rewind()
        result["start"] = _test(session, tasks, 0, "Testing the start")
        session.load(shipped.path)  # From its files, so that the figures are those of what ships.
        result["test"] = _test(session, tasks, shipped.step, f"Testing step {shipped.step}")
        if session.successes.withdrawn:  # Perhaps only since the start was tested.
            result["start"] |= figures_of(tasks, episodes.by_task("test", 0))
        before, after = paired_means(episodes.read(0, "test"), episodes.read(shipped.step, "test"), "reward")
        result["difference"] = asdict(paired(before, after)) if before.keys() & after.keys() else None
    metrics = read_metrics(home, name)
    images = {"reward.png": plots.reward_curve(name, metrics), "training.png": plots.training_panels(name, metrics)}
    result["plots"] = [store_plot(home, name, *image).relative_to(home.path).as_posix() for image in images.items()]
    update_run(home, name, result={"run": name, **result})
    return result


def _test(session: Session, tasks: Sequence[Task], step: int, stage: str) -> Result:
    figures = evaluate(session, tasks, step, "test", stage)
    session.record(step, as_metrics(figures, "test/"), replace=True)
    return figures
