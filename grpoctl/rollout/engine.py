"""Plays many episodes side by side.

Each episode is plain sequential code on a thread of its own. The calling thread runs the sampler and is the only
one to see finished episodes, so torch and the registry each stay on one thread, and Ctrl-C lands in one place.
"""

import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from ..core.env import Env
from ..core.episode import Episode
from ..core.errors import RunError
from ..core.seeds import derive_seed
from ..core.settings import RolloutSettings
from .play import Cancelled, Play
from .players import Model, ModelPlayer, Player, Script, ScriptedPlayer
from .samplers.sampler import Request, Sampler

# How long the sampler waits for environments, so that episodes with quick ones stay in one batch.
GATHER_SECONDS = 0.05
POLL_SECONDS = 0.2
CLOSE_SECONDS = 2.0
LEAVE_SECONDS = 1.0


@dataclass(eq=False)
class Seat:
    """An episode in play. Once it is stuck it has a `verdict`, and nothing else that its thread says counts."""

    play: Play
    attempt: int
    thread: threading.Thread = field(init=False)
    answers: queue.SimpleQueue[bool] = field(default_factory=queue.SimpleQueue)
    stream: object = None
    awaited_until: float = field(default_factory=lambda: time.monotonic() + GATHER_SECONDS)
    verdict: Episode | None = None


class Engine:
    """One pass of a policy over some episodes."""

    def __init__(
        self,
        make_env: Callable[[], Env],
        policy: Model | Script,
        limits: RolloutSettings,
        seed: int,
        teacher: Script | None = None,
    ) -> None:
        self._make_env, self._policy, self._limits, self._seed = make_env, policy, limits, seed
        self._teacher = teacher
        self._sampler = policy.sampler if isinstance(policy, Model) else None
        self._events: queue.SimpleQueue[tuple[Seat, Request | Episode | BaseException]] = queue.SimpleQueue()
        self._seats: set[Seat] = set()
        self._sampling: dict[Request, Seat] = {}

    def play(self, blanks: Iterable[Episode]) -> Generator[Episode | None, None, None]:
        """Yield each episode as it ends, and None between times, so that the caller can see to other things."""
        waiting = iter(blanks)
        with ExitStack() as cleanup:
            cleanup.callback(self._cancel)
            serving = False
            while True:
                while len(self._seats) < self._limits.max_concurrency and (blank := next(waiting, None)):
                    self._start(blank)
                if not self._seats:
                    return
                self._give_up_on_the_stuck()
                if (event := self._next_event()) is not None:
                    if self._sampler and not serving and isinstance(event[1], Request):  # A stored pass needs none.
                        cleanup.enter_context(self._sampler.serving())
                        serving = True
                    yield self._handle(*event)
                    continue
                if self._sampler and self._sampling:
                    self._answer(_advanced(self._sampler))
                yield None

    def _start(self, blank: Episode, attempt: int = 0) -> None:
        seat = Seat(Play(blank, self._limits), attempt)
        seat.thread = threading.Thread(target=self._work, args=(seat,), daemon=True)
        self._seats.add(seat)
        seat.thread.start()

    def _work(self, seat: Seat) -> None:
        try:
            self._events.put((seat, seat.play.run(self._make_env, partial(self._player, seat))))
        except BaseException as error:
            self._events.put((seat, error))

    def _player(self, seat: Seat, env: Env) -> Player:
        if self._teacher and seat.play.blank.teacher:
            return ScriptedPlayer(partial(seat.play.call, self._teacher, env), self._limits.stop)
        if not isinstance(self._policy, Model):
            return ScriptedPlayer(partial(seat.play.call, self._policy, env), self._limits.stop)

        def sample(request: Request) -> None:
            self._events.put((seat, request))
            if not seat.answers.get():
                raise Cancelled

        blank = seat.play.blank
        return ModelPlayer(self._policy, derive_seed(self._seed, blank.step, blank.task.id, blank.sample), sample)

    def _next_event(self) -> tuple[Seat, Request | Episode | BaseException] | None:
        patience = POLL_SECONDS
        if self._sampling:  # Each seat has its own deadline, so a slow environment is waited for once a turn.
            patience = max(seat.awaited_until for seat in self._seats) - time.monotonic()
        try:
            return self._events.get(timeout=max(patience, 0))
        except queue.Empty:
            return None

    def _handle(self, seat: Seat, event: Request | Episode | BaseException) -> Episode | None:
        if seat not in self._seats or (seat.verdict and event is not seat.verdict):
            return None
        if isinstance(event, BaseException):
            raise event
        stream = event.stream if isinstance(event, Request) else None
        if self._sampler and seat.stream not in (None, stream):
            self._sampler.release(seat.stream)
        if isinstance(event, Request):
            assert self._sampler is not None
            seat.stream, seat.awaited_until, self._sampling[event] = stream, 0.0, seat
            self._sampler.submit(event)
            return None
        self._dismiss(seat)
        if event.outcome == "error" and seat.attempt < self._limits.retries:
            self._start(seat.play.blank, seat.attempt + 1)
            return None
        return event

    def _answer(self, finished: list[Request]) -> None:
        for request in finished:
            seat = self._sampling.pop(request)
            seat.awaited_until = time.monotonic() + GATHER_SECONDS
            seat.answers.put(True)

    def _give_up_on_the_stuck(self) -> None:
        limit, now = self._limits.turn_timeout, time.monotonic()
        for seat in self._seats:
            if (since := seat.play.called_at) is not None and now - since > limit and not seat.verdict:
                error = f"TimeoutError: the environment did not answer within {limit:g} s (rollout.turn_timeout)"
                seat.play.cancelled = True
                seat.verdict = seat.play.result or seat.play.failed(error)  # A result: only close() is stuck.
                threading.Thread(target=self._abandon, args=(seat, seat.verdict), daemon=True).start()

    def _abandon(self, seat: Seat, verdict: Episode) -> None:
        """The seat stays taken while its environment closes, so that `max_concurrency` also bounds those."""
        _close([seat.play])
        self._events.put((seat, verdict))

    def _dismiss(self, seat: Seat) -> None:
        self._seats.remove(seat)
        seat.play.cancelled = True
        seat.answers.put(False)

    def _cancel(self) -> None:
        seats = list(self._seats)
        for seat in seats:
            self._dismiss(seat)
        _join([seat.thread for seat in seats], LEAVE_SECONDS)
        _close([seat.play for seat in seats if seat.thread.is_alive()])
        _join([seat.thread for seat in seats], LEAVE_SECONDS)  # Some were in their own close() all along.


def _advanced(sampler: Sampler) -> list[Request]:
    try:
        return sampler.advance()
    except RuntimeError as error:
        if type(error).__name__ == "OutOfMemoryError":  # By name, as a script's pass has no torch.
            raise RunError("Sampling ran out of memory. Resume with a lower --max-concurrency.") from None
        raise


def _close(plays: Iterable[Play]) -> None:
    """A thread cannot be killed. Closing its environment from another frees what it holds."""
    closers = [threading.Thread(target=play.close, daemon=True) for play in plays]
    for closer in closers:
        closer.start()
    _join(closers, CLOSE_SECONDS)


def _join(threads: Iterable[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
