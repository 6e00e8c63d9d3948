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
class Rollout:
    """An episode in progress. A stuck one gets a `forced_result`, and all else from its thread is ignored."""

    play: Play
    attempt: int
    thread: threading.Thread = field(init=False)
    answers: queue.SimpleQueue[bool] = field(default_factory=queue.SimpleQueue)
    stream: object = None
    awaited_until: float = field(default_factory=lambda: time.monotonic() + GATHER_SECONDS)
    forced_result: Episode | None = None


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
        self._events: queue.SimpleQueue[tuple[Rollout, Request | Episode | BaseException]] = queue.SimpleQueue()
        self._rollouts: set[Rollout] = set()
        self._sampling: dict[Request, Rollout] = {}

    def play(self, blanks: Iterable[Episode]) -> Generator[Episode | None, None, None]:
        """Yield each episode as it ends, and None between times, so that the caller can see to other things."""
        waiting = iter(blanks)
        with ExitStack() as cleanup:
            cleanup.callback(self._cancel)
            serving = False
            while True:
                while len(self._rollouts) < self._limits.max_concurrency and (blank := next(waiting, None)):
                    self._start(blank)
                if not self._rollouts:
                    return
                self._enforce_turn_timeout()
                if (event := self._next_event()) is not None:
                    if self._sampler and not serving and isinstance(event[1], Request):  # A stored pass needs none.
                        cleanup.enter_context(self._sampler.serving())
                        serving = True
                    yield self._handle(*event)
                    continue
                if self._sampler and self._sampling:
                    self._advance(self._sampler)
                yield None

    def _start(self, blank: Episode, attempt: int = 0) -> None:
        rollout = Rollout(Play(blank, self._limits), attempt)
        rollout.thread = threading.Thread(target=self._work, args=(rollout,), daemon=True)
        self._rollouts.add(rollout)
        rollout.thread.start()

    def _work(self, rollout: Rollout) -> None:
        try:
            self._events.put((rollout, rollout.play.run(self._make_env, partial(self._player, rollout))))
        except BaseException as error:
            self._events.put((rollout, error))

    def _player(self, rollout: Rollout, env: Env) -> Player:
        blank = rollout.play.blank
        policy = self._teacher if self._teacher and blank.teacher else self._policy
        if not isinstance(policy, Model):
            return ScriptedPlayer(partial(rollout.play.call, policy, env), self._limits.stop)

        def sample(request: Request) -> None:
            self._events.put((rollout, request))
            if not rollout.answers.get():
                raise Cancelled

        return ModelPlayer(policy, derive_seed(self._seed, blank.step, blank.task.id, blank.sample), sample)

    def _next_event(self) -> tuple[Rollout, Request | Episode | BaseException] | None:
        timeout = POLL_SECONDS
        if self._sampling:  # Each rollout has its own deadline, so a slow environment is waited for once a turn.
            timeout = max(rollout.awaited_until for rollout in self._rollouts) - time.monotonic()
        try:
            return self._events.get(timeout=max(timeout, 0))
        except queue.Empty:
            return None

    def _handle(self, rollout: Rollout, event: Request | Episode | BaseException) -> Episode | None:
        if rollout not in self._rollouts or (rollout.forced_result and event is not rollout.forced_result):
            return None
        if isinstance(event, BaseException):
            raise event
        stream = event.stream if isinstance(event, Request) else None
        if self._sampler and rollout.stream not in (None, stream):
            self._sampler.release(rollout.stream)
        if isinstance(event, Request):
            assert self._sampler is not None
            rollout.stream, rollout.awaited_until, self._sampling[event] = stream, 0.0, rollout
            self._sampler.submit(event)
            return None
        self._remove(rollout)
        if event.outcome == "error" and rollout.attempt < self._limits.retries:
            self._start(rollout.play.blank, rollout.attempt + 1)
            return None
        return event

    def _advance(self, sampler: Sampler) -> None:
        """Let the sampler work a little, and wake the episodes whose replies it has finished."""
        try:
            finished = sampler.advance()
        except RuntimeError as error:
            if type(error).__name__ == "OutOfMemoryError":  # By name, as a script's pass has no torch.
                raise RunError("Sampling ran out of memory. Resume with a lower --max-concurrency.") from None
            raise
        for request in finished:
            rollout = self._sampling.pop(request)
            rollout.awaited_until = time.monotonic() + GATHER_SECONDS
            rollout.answers.put(True)

    def _enforce_turn_timeout(self) -> None:
        limit, now = self._limits.turn_timeout, time.monotonic()
        for rollout in self._rollouts:
            if (since := rollout.play.called_at) is not None and now - since > limit and not rollout.forced_result:
                error = f"TimeoutError: the environment did not answer within {limit:g} s (rollout.turn_timeout)"
                rollout.play.cancelled = True
                rollout.forced_result = rollout.play.result or rollout.play.failed(error)  # Only close() may be stuck.
                threading.Thread(target=self._abandon, args=(rollout, rollout.forced_result), daemon=True).start()

    def _abandon(self, rollout: Rollout, forced_result: Episode) -> None:
        """Close a stuck episode's environment, and only then end it, so that `max_concurrency` bounds those too."""
        _close([rollout.play])
        self._events.put((rollout, forced_result))

    def _remove(self, rollout: Rollout) -> None:
        self._rollouts.remove(rollout)
        rollout.play.cancelled = True
        rollout.answers.put(False)

    def _cancel(self) -> None:
        rollouts = list(self._rollouts)
        for rollout in rollouts:
            self._remove(rollout)
        _join([rollout.thread for rollout in rollouts], LEAVE_SECONDS)
        _close([rollout.play for rollout in rollouts if rollout.thread.is_alive()])
        _join([rollout.thread for rollout in rollouts], LEAVE_SECONDS)  # Some were in their own close() all along.


def _close(plays: Iterable[Play]) -> None:
    """Close the environments from other threads. A stuck thread cannot be killed, but this frees what it holds."""
    closers = [threading.Thread(target=play.close, daemon=True) for play in plays]
    for closer in closers:
        closer.start()
    _join(closers, CLOSE_SECONDS)


def _join(threads: Iterable[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
