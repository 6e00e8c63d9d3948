"""What the live page may ask, and the phases that answer."""

from collections.abc import Callable
from functools import cached_property
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, Json

from ..phases.browsing.groups import course, excerpts, first_group, listed_groups
from ..phases.browsing.results import shown_results, task_changes
from ..phases.browsing.runs import curves, listed_runs, settings_table
from ..phases.browsing.sweeps import listed_candidates
from ..phases.inspection.diagnosing import findings
from ..phases.results.pairing import Side
from ..phases.results.report_results import pairs_of, results_of
from ..registry.filters import Filter, Mark
from ..registry.groups import Order, count_episodes
from ..registry.home import Home
from ..registry.pulse import pulse
from ..registry.runs import Run, all_runs, get_run
from ..session.tokens import Decoder

Whole = Annotated[int, Field(ge=0, lt=2**48)]


class Asked(BaseModel):
    """A query string. `at` is the step, split and index of a group, and the fields from `step` on are a filter."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    runs: str = ""
    since: Json[dict[str, Whole]] = Field(default_factory=dict)
    rest: bool = False
    tasks: Json[list[str]] = Field(default_factory=list)
    order: Order = "played"
    page: Whole = 0
    at: Json[tuple[Whole, str, Whole | None]] | None = None
    tokens: bool = False
    step: Whole | None = None
    split: str | None = None
    task: str | None = None
    source: str | None = None
    scenario: str | None = None
    outcome: str | None = None
    mark: Mark | None = None
    low: float | None = None
    high: float | None = None
    text: str | None = None

    @property
    def wanted(self) -> Filter:
        names = {"step", "split", "source", "scenario", "outcome", "mark", "low", "high", "text"}
        return Filter(task_id=self.task, **self.model_dump(include=names))


class Question:
    """One request, with the runs that it names."""

    def __init__(self, home: Home, asked: Asked, decoder: Decoder) -> None:
        self.home, self.asked, self.decoder = home, asked, decoder

    @cached_property
    def runs(self) -> list[Run]:
        return [get_run(self.home, name) for name in dict.fromkeys(self.asked.runs.split(","))]

    @property
    def run(self) -> Run:
        return self.runs[0]

    @cached_property
    def results(self) -> list[list[Side]]:
        return [results_of(self.home, run) for run in self.runs]


def _group(q: Question) -> object:
    step, split, index = q.asked.at or (None, None, None)
    place = Filter(step, split, group=index) if index is not None else Filter(step, split, q.asked.task)
    return first_group(q.home, q.run, place, q.asked.wanted, q.decoder if q.asked.tokens else None)


ANSWERS: dict[str, Callable[[Question], object]] = {
    "pulse": lambda q: pulse(q.home),
    "runs": lambda q: listed_runs(q.home, q.runs if q.asked.runs else all_runs(q.home)),
    "curves": lambda q: curves(q.home, q.runs, q.asked.since, q.asked.rest),
    "candidates": lambda q: listed_candidates(q.home, q.run),
    "findings": lambda q: [findings(q.home, run) for run in q.runs],
    "results": lambda q: shown_results(q.home, q.results, pairs_of(q.home, q.results)),
    "changes": lambda q: task_changes(q.home, pairs_of(q.home, q.results)),
    "settings": lambda q: settings_table(q.runs),
    "groups": lambda q: listed_groups(q.home, q.run, q.asked.wanted, q.asked.order, q.asked.page),
    "count": lambda q: [count_episodes(q.home, q.run.name, wanted) for wanted in (q.asked.wanted, Filter())],
    "group": _group,
    "course": lambda q: course(q.home, q.run, q.asked.task or ""),
    "excerpts": lambda q: excerpts(q.home, q.run, q.asked.step, q.asked.split, q.asked.tasks),
}
BEFORE_ANY_RUN: dict[str, object] = {"pulse": {}, "runs": []}
