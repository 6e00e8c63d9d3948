"""Noticing that a run mostly waits for its reward functions, and saying what would help."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import monotonic

from ...core.progress import log
from ...inputs.code.plugins import RewardSpec
from .call import Needs
from .pool import ASYNC_CALLS

NOTICED_AFTER_SECONDS = 5.0


class _Clock:
    """Runs while at least one call of a function is in progress."""

    def __init__(self) -> None:
        self._calls, self._seconds, self._since = 0, 0.0, 0.0
        self._lock = threading.Lock()

    def count(self, more: int = 0) -> float:
        """Note calls that begin or end, and give the seconds so far."""
        with self._lock:
            now = monotonic()
            self._seconds += now - self._since if self._calls else 0.0
            self._calls, self._since = self._calls + more, now
            return self._seconds


class Waits:
    def __init__(self, specs: Sequence[RewardSpec], needs: Mapping[str, Needs], workers: int | None) -> None:
        self._specs, self._needs, self._workers = specs, needs, workers
        self._clocks = {spec.name: _Clock() for spec in specs}
        self._any = _Clock()
        self._began, self._waited, self._said = monotonic(), 0.0, False

    @contextmanager
    def calling(self, name: str) -> Iterator[None]:
        for clock in (self._any, self._clocks[name]):
            clock.count(1)
        try:
            yield
        finally:
            for clock in (self._any, self._clocks[name]):
                clock.count(-1)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Time a wait for a grade with nothing else to do. Time in which only a judge is at work does not count."""
        before = self._any.count()
        yield
        self._waited += self._any.count() - before
        if not self._said and self._waited > max(NOTICED_AFTER_SECONDS, (monotonic() - self._began) / 2):
            self._said = True
            slowest = max(self._specs, key=lambda spec: self._clocks[spec.name].count())
            log.warning(f"So far the run has mostly waited for the reward {slowest.name}. {self._cure(slowest)}")

    def _cure(self, spec: RewardSpec) -> str:
        if spec.model:
            return f"It is loaded once, whatever reward.workers is. Give it a GPU: --reward-arg {spec.name}.device=cuda"
        if self._needs[spec.name].is_async:
            most = self._workers or ASYNC_CALLS
            return f"Up to {most} calls run at once (--set reward.workers=N), but only while they `await`."
        return (
            f"Its calls run {self._workers or 1} at a time. "
            "With --set reward.workers=N, N run at once, each in a process that loads it again."
        )
