"""Plays many episodes side by side.

Each episode is plain sequential code on a thread of its own. The calling thread runs the sampler and is the only
one to see finished episodes, so torch and the registry each stay on one thread, and Ctrl-C lands in one place.
"""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from ..core.env import Env
from ..core.episode import Episode
from ..core.mixture import Name
from ..core.seeds import derive_seed
from ..core.settings import RolloutSettings
from .play import Cancelled, Play
from .players import Model, ModelPlayer, Player, Script, ScriptedPlayer
from .samplers.sampler import Request, Sampler

if TYPE_CHECKING:
    from .agents.agent import Agent

# How long the sampler waits for environments, so that episodes with quick ones stay in one batch.
GATHER_SECONDS = 0.05
POLL_SECONDS = 0.2
CLOSE_SECONDS = 2.0
LEAVE_SECONDS = 1.0
# The contexts that stay cached for an agent, which may come back to one. An environment has only its last.
AGENT_STREAMS = 8


@dataclass(frozen=True)
class Setup:
    """Where the episodes of one source are played, by whom, and within which limits."""

    make_env: "Callable[[], Env] | Agent"
    policy: Model | Script
    limits: RolloutSettings
    teacher: Script | None = None


@dataclass(frozen=True)
class Ask:
    """A request, and what to call once it is sampled. An agent may have several under way."""

    request: Request
    sampled: Callable[[], None]


Event = Ask | Episode | BaseException


@dataclass(eq=False)
class Rollout:
    """An episode in progress. A stuck one gets a `forced_result`, and all else from its thread is ignored."""

    play: Play
    setup: Setup
    attempt: int
    thread: threading.Thread = field(init=False)
    answers: queue.SimpleQueue[bool] = field(default_factory=queue.SimpleQueue)
    streams: list[object] = field(default_factory=list)  # The one that was used last comes last.
    sampling: set[Request] = field(default_factory=set)
    awaited_until: float = field(default_factory=lambda: time.monotonic() + GATHER_SECONDS)
    forced_result: Episode | None = None


class Engine:
    """One pass of a policy over some episodes, each in an environment of its own or played by an agent.

    Each is played by the setup of its task's source. Those share one sampler, and so one batch.
    """

    def __init__(self, setups: Mapping[Name, Setup], seed: int) -> None:
        self._setups, self._seed = setups, seed
        self._sampler = next((own.policy.sampler for own in setups.values() if isinstance(own.policy, Model)), None)
        self._most = max(setup.limits.max_concurrency for setup in setups.values())
        self._events: queue.SimpleQueue[tuple[Rollout, Event]] = queue.SimpleQueue()
        self._rollouts: set[Rollout] = set()
        self._in_play = Counter[Name]()
        self._sampling: dict[Request, tuple[Rollout, Ask]] = {}

    def play(self, blanks: Iterable[Episode]) -> Generator[Episode | None, None, None]:
        """Yield each episode as it ends, and None between times, so that the caller can see to other things."""
        waiting, blank = iter(blanks), None
        with ExitStack() as cleanup:
            cleanup.callback(self._cancel)
            serving = False
            while True:
                while len(self._rollouts) < self._most and (blank := blank or next(waiting, None)):
                    if self._in_play[name := blank.task.source_name] >= self._setups[name].limits.max_concurrency:
                        break
                    self._start(blank)
                    blank = None
                if not self._rollouts:
                    return
                self._enforce_turn_timeout()
                if (event := self._next_event()) is not None:
                    if self._sampler and not serving and isinstance(event[1], Ask):  # A stored pass needs none.
                        cleanup.enter_context(self._sampler.serving())
                        serving = True
                    yield self._handle(*event)
                    continue
                if self._sampler and self._sampling:
                    self._advance(self._sampler)
                yield None

    def _start(self, blank: Episode, attempt: int = 0) -> None:
        setup = self._setups[blank.task.source_name]
        rollout = Rollout(Play(blank, setup.limits), setup, attempt)
        rollout.thread = threading.Thread(target=self._work, args=(rollout,), daemon=True)
        self._rollouts.add(rollout)
        self._in_play[blank.task.source_name] += 1
        rollout.thread.start()

    def _work(self, rollout: Rollout) -> None:
        try:
            self._events.put((rollout, self._played(rollout)))
        except BaseException as error:
            self._events.put((rollout, error))

    def _played(self, rollout: Rollout) -> Episode:
        play, setup, blank = rollout.play, rollout.setup, rollout.play.blank
        policy = setup.teacher if setup.teacher and blank.teacher else setup.policy
        seed = derive_seed(self._seed, blank.step, blank.task.own.id, blank.sample)

        def submit(request: Request, sampled: Callable[[], None]) -> None:
            self._events.put((rollout, Ask(request, sampled)))

        def sample(request: Request) -> None:
            submit(request, partial(rollout.answers.put, True))
            if not rollout.answers.get():
                raise Cancelled

        def player(env: Env) -> Player:
            if isinstance(policy, Model):
                return ModelPlayer(policy, seed, sample)
            return ScriptedPlayer(partial(play.call, policy, env), setup.limits.stop)

        if callable(setup.make_env):
            return play.run(setup.make_env, player)
        return setup.make_env.play(blank, policy, seed, submit, lambda: play.cancelled)

    def _next_event(self) -> tuple[Rollout, Event] | None:
        timeout = POLL_SECONDS
        if self._sampling:  # Each rollout has its own deadline, so a slow environment is waited for once a turn.
            timeout = max(rollout.awaited_until for rollout in self._rollouts) - time.monotonic()
        try:
            return self._events.get(timeout=max(timeout, 0))
        except queue.Empty:
            return None

    def _handle(self, rollout: Rollout, event: Event) -> Episode | None:
        if rollout not in self._rollouts or (rollout.forced_result and event is not rollout.forced_result):
            return None
        if isinstance(event, BaseException):
            raise event
        if isinstance(event, Ask):
            self._submit(rollout, event)
            return None
        self._remove(rollout)
        for request in rollout.sampling:  # Its agent did not wait for it, so it ends at its next token.
            request.max_new_tokens = len(request.ids) + 1
        self._release(rollout, keep=0)
        if event.outcome == "error" and rollout.attempt < rollout.setup.limits.retries:
            self._start(rollout.play.blank, rollout.attempt + 1)
            return None
        return event

    def _submit(self, rollout: Rollout, ask: Ask) -> None:
        assert self._sampler is not None
        request = ask.request
        rollout.streams = [*(stream for stream in rollout.streams if stream is not request.stream), request.stream]
        rollout.sampling.add(request)
        self._release(rollout, keep=1 if callable(rollout.setup.make_env) else AGENT_STREAMS)
        rollout.awaited_until, self._sampling[request] = 0.0, (rollout, ask)
        self._sampler.submit(request)

    def _release(self, rollout: Rollout, keep: int) -> None:
        """Free its streams, but for the last `keep` and any that are being sampled."""
        busy = [request.stream for request in rollout.sampling]
        for stream in rollout.streams[: -keep or None]:
            if self._sampler and stream not in busy:
                rollout.streams.remove(stream)
                self._sampler.release(stream)

    def _advance(self, sampler: Sampler) -> None:
        """Let the sampler work a little, and wake the episodes whose replies it has finished."""
        for request in sampler.advance():
            rollout, ask = self._sampling.pop(request)
            rollout.sampling.remove(request)
            if rollout not in self._rollouts:
                self._release(rollout, keep=0)
                continue
            rollout.awaited_until = time.monotonic() + GATHER_SECONDS
            ask.sampled()

    def _enforce_turn_timeout(self) -> None:
        now = time.monotonic()
        for rollout in self._rollouts:
            limit = rollout.setup.limits.turn_timeout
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
        self._in_play[rollout.play.blank.task.source_name] -= 1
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
