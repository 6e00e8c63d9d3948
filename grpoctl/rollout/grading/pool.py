"""Calls at once: those of async functions on one worker's event loop, and plain ones in a worker each."""

import resource
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from ...core.env import Context
from ...core.errors import RunError, UsageError
from ...core.progress import log
from ...core.settings import RewardSettings
from ...inputs.code.plugins import RewardSpec
from .call import Request, Score
from .code import serialized
from .process import Launcher
from .worker import NotLoaded, RewardWorker

T = TypeVar("T")

ASYNC_CALLS = 64
SPARE_FILES = 128


class RewardPool:
    """Some reward functions, loaded once. Only `reward.workers` loads them again, as plain calls come to need it."""

    def __init__(
        self, launcher: Launcher, specs: Sequence[RewardSpec], settings: RewardSettings, context: Context
    ) -> None:
        workers = settings.workers or 1
        _check_open_files(workers)
        setup = {
            "functions": [serialized(spec) | {"args": spec.args | settings.args.get(spec.name, {})} for spec in specs],
            "context": vars(context) | {"data": context.data.model_dump(), "sandbox": context.sandbox.model_dump()},
            "at_once": settings.workers or ASYNC_CALLS,
        }
        self.first = RewardWorker(launcher, setup, settings.timeout)
        self.needs = self.first.load()
        self._workers, self._serial = settings.workers, threading.Lock()
        self._threads = ThreadPoolExecutor(settings.workers or ASYNC_CALLS)
        # A plain call holds up the async ones in its process, so where there may be several processes, they part.
        apart = workers > 1 and any(needs.is_async for needs in self.needs.values())
        self._others = [RewardWorker(launcher, setup, settings.timeout) for _ in range(workers - (not apart))]
        self._idle = [*self._others] if apart else [*self._others, self.first]  # As many as plain calls at once.

    def begin(self, name: str, jobs: Sequence[Callable[[], T]]) -> Callable[[], list[T]]:
        """Queue `jobs`, which call the function `name`. What this returns waits for their results."""
        if self._workers == 1 or not (self._workers or self.needs[name].is_async):
            return partial(self._serially, jobs)
        try:
            futures = list(map(self._threads.submit, jobs))
        except RuntimeError as error:
            raise RunError(f"The reward {name} could not be called: {error}") from error
        return lambda: [future.result() for future in futures]

    def call(self, request: Request, alone: bool) -> list[Score]:
        if self.needs[request.name].is_async:
            return self.first.call(request, alone)
        worker = self._idle.pop()
        try:
            return worker.call(request, alone)
        except NotLoaded as failure:
            if worker is self.first:
                raise
            log.warning(f"Fewer than reward.workers calls will run at once. {failure}")
            worker = self.first
            return worker.call(request, alone)
        finally:
            self._idle.append(worker)

    def close(self) -> None:
        """Stop the threads and workers. Call it after the launcher's `close`, which ends all calls."""
        self._threads.shutdown()
        with self._serial:
            for worker in (self.first, *self._others):
                worker.stop()

    def _serially(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Run the jobs on this thread. Where calls cannot overlap, another would only cost time."""
        with self._serial:
            return [job() for job in jobs]


def _check_open_files(workers: int) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if workers > 1 and 0 < limit < (needed := 3 * workers + SPARE_FILES):
        raise UsageError(f"reward.workers={workers} needs more open files. Lower it, or first run: ulimit -n {needed}")
