"""Bars with the time left, and a line for each training step, which is also all that a log file gets."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich import progress as bars

from ..core.figures import number
from ..core.progress import OnProgress, Progress
from .console import err, say

LOG_SECONDS = 30
REDRAW_SECONDS = 0.5


class Display:
    def __init__(self, live: bars.Progress) -> None:
        self._live = live
        self._training = live.add_task("", visible=False)
        self._pass = live.add_task("", visible=False)
        self._run: str | None = None
        self._first: tuple[float, int] | None = None
        self._logged = time.monotonic()

    def __call__(self, event: Progress) -> None:
        if event.run != self._run:
            self._run, self._first = event.run, None
            say(f"Run {event.run}", "bold")
        if event.stage == "Validation":
            say(f"val  {event.done:>{len(str(event.total))}}/{event.total}  {_validation(event.metrics)}", "cyan")
        elif event.stage == "Training":
            self._step(event)
        else:
            self._bar(event)

    def _step(self, event: Progress) -> None:
        began, first = self._first = self._first or (time.monotonic(), event.done)
        self._live.update(self._training, description="Training", completed=event.done, total=event.total, visible=True)
        self._logged = time.monotonic()
        if event.metrics:
            left = (time.monotonic() - began) / max(event.done - first, 1) * (event.total - event.done)
            place = f"{event.done:>{len(str(event.total))}}/{event.total}"
            say(f"step {place}  {_step(event.metrics)}  {timedelta(seconds=round(left))} left")

    def _bar(self, event: Progress) -> None:
        if event.done == 0:
            self._live.reset(self._pass, description=event.stage, total=event.total, visible=True)
        self._live.update(self._pass, completed=event.done, visible=event.done < event.total)
        if not err.is_terminal and time.monotonic() - self._logged > LOG_SECONDS:
            self._logged = time.monotonic()
            say(f"{event.stage}: {event.done}/{event.total}")


class NotebookDisplay(Display):
    """Shows the bars as one output of the cell, which it replaces. Rich's own way would need ipywidgets."""

    _output: Any = None
    _drawn = 0.0

    def __call__(self, event: Progress) -> None:
        self._logged = time.monotonic()
        super().__call__(event)
        if event.done in (0, event.total) or event.metrics or time.monotonic() - self._drawn > REDRAW_SECONDS:
            self._drawn, table = time.monotonic(), self._live.make_tasks_table(self._live.tasks)
            if self._output is None:
                self._output = sys.modules["IPython.display"].display(table, display_id=True)
            else:
                self._output.update(table)


def _step(metrics: Mapping[str, float]) -> str:
    formats = {
        "reward": "reward {:.3f}",
        "kl": "KL {:.4f}",
        "distill/kl": "distill KL {:.4f}",
        "groups_with_signal": f"signal {{:.0f}}/{metrics.get('groups', 0):.0f}",
        "tokens_per_second": "{:.0f} tokens/s",
    }
    if "distill/kl" in metrics and not metrics["groups_with_signal"]:  # "signal 0" would say that nothing teaches.
        del formats["groups_with_signal"]
    shown = [text.format(metrics[name]) for name, text in formats.items() if name in metrics]
    if metrics.get("step_scale", 1) < 1:
        shown.append(f"step scale {metrics['step_scale']:.2g}")
    return "  ".join([*(shown or [f"loss {metrics.get('loss', 0):.4f}"]), *_faults(metrics, "")])


def _validation(metrics: Mapping[str, float]) -> str:
    scored, of_all = (number(metrics.get(f"val/{name}"), ".0%") for name in ("success", "success_all"))
    left_out = f" of scored, {of_all} of all" if of_all and of_all != scored else ""
    success = [f"success {scored}{left_out}"] if scored else []
    return "  ".join([f"reward {metrics['val/reward']:.3f}", *success, *_faults(metrics, "val/")])


def _faults(metrics: Mapping[str, float], prefix: str) -> list[str]:
    names = ("errors", "unscored", "teacher/errors", "teacher/unscored", "groups_dropped", "skipped_updates")
    counts = {name.replace("_", " ").replace("/", " "): metrics.get(prefix + name) for name in names}
    return [f"{name} {count:.0f}" for name, count in counts.items() if count]


@contextmanager
def progress_display() -> Iterator[OnProgress]:
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
    )
    off = not err.is_terminal or _in_a_notebook()  # A kernel asks for colour, so passes for a terminal.
    with bars.Progress(
        *columns, console=err, transient=True, refresh_per_second=2, speed_estimate_period=3600, disable=off
    ) as live:
        yield NotebookDisplay(live) if _in_a_notebook() else Display(live)


def _in_a_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
