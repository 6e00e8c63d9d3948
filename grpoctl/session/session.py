"""The parts of an open run. Only a command's top function takes them all."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from typing import Any, NamedTuple

from ..core.mixture import naming, sources_of
from ..rollout.endpoint import Endpoint
from .environment import open_environment
from .origins.references import Reference
from .rollouts import Rollouts
from .run_log import RunLog
from .task_source import TaskSource
from .weights import Weights


class Session(NamedTuple):
    run_log: RunLog
    sources: list[TaskSource]
    weights: Weights
    rollouts: Rollouts


Result = dict[str, Any]
Work = Callable[[Session], Result]


@contextmanager
def open_session(run_log: RunLog, start: Reference) -> Iterator[Session]:
    run, settings = run_log.run, run_log.settings
    with ExitStack() as environments, ExitStack() as held:
        weights, sources = Weights(run_log, start, held), []
        columns: dict[str, Any] = {}

        @cache  # So that all sources keep to one limit on requests.
        def endpoint(model: str) -> Endpoint:
            return held.enter_context(closing(Endpoint(model, settings.api)))

        for name, own in sources_of(settings).items():
            with naming(name):
                environment = environments.enter_context(open_environment(own, run.owner, run_log.home))
                sources.append(TaskSource(name, environment, run_log, weights, endpoint))
                columns |= {} if run.kind == "rescore" else environment.announce_columns()
        rollouts = Rollouts(run_log, sources, weights)
        run_log.note(columns=columns)
        with run_log.trackers:
            yield Session(run_log, sources, weights, rollouts)
