"""Answering the requests of one episode's agent, and keeping the replies that reached it."""

import asyncio
import math
import threading
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ...core.env import Env
from ...core.episode import Outcome
from ...core.progress import log
from ...core.seeds import derive_seed
from ...core.settings import RolloutSettings
from ..gateway.history import Exchange, History, Question
from ..gateway.replies import Draft, scripted
from ..gateway.request import ChatReply, ChatRequest, Exhausted, Refused
from ..players import Model, Script
from ..samplers.sampler import Request
from .llm import MODEL

Submit = Callable[[Request, Callable[[], None]], None]
"""Has a request sampled, and then calls back. It does not block."""

SPENT = "This key is unknown, or its episode has ended."


@dataclass(eq=False)
class Call:
    """One reply, for a request and its retries. Calls that overlap in time have one `wave`."""

    question: Question
    wave: int
    answer: Future[Exchange] = field(default_factory=Future)
    clients: int = 0
    sent: int = 0


@dataclass(frozen=True)
class RanOut:
    outcome: Outcome
    reason: str
    wave: int


class Calls:
    """`respond` runs on the gateway's event loop, and the rest on other threads. A run's episodes share `noticed`."""

    def __init__(
        self, policy: Model | Script, limits: RolloutSettings, seed: int, submit: Submit, noticed: set[str]
    ) -> None:
        self._policy, self._limits, self._seed, self._submit, self._noticed = policy, limits, seed, submit, noticed
        self.failure: BaseException | None = None  # The policy's own, which the agent must not turn into a score.
        self.ran_out: RanOut | None = None
        self._lock = threading.RLock()
        self._history = History(limits.system)
        self._calls: list[Call] = []
        self._repeats: defaultdict[str, list[Call]] = defaultdict(list)
        self._unanswered: set[Call] = set()
        self._streams: dict[Exchange | None, object] = {}  # Of the replies that nothing has gone on from.
        self._wave, self._closed = 0, False
        self._since, self._own_seconds = time.monotonic(), 0.0

    async def respond(self, request: ChatRequest) -> AsyncGenerator[ChatReply, None]:
        with self._lock:
            call = self._call_for(request)
            call.clients += 1
        try:
            exchange = await asyncio.wrap_future(call.answer)
            self._history.add(call.question, exchange)
            call.sent += 1  # Before it goes: the agent may have returned by the time that the server confirms it.
            try:
                yield exchange.reply
            except BaseException:
                call.sent -= 1
                raise
        finally:
            call.clients -= 1

    def silent_for(self) -> float:
        """Seconds since the agent's last reply, or 0 while the sampler is at work for it."""
        with self._lock:
            return 0.0 if self._unanswered and isinstance(self._policy, Model) else time.monotonic() - self._since

    def close(self) -> dict[Exchange, int]:
        """Turn away whoever still waits. Give the replies that the agent got or went on from, with their waves."""
        with self._lock:
            self._closed = True
            for call in self._unanswered:
                with suppress(InvalidStateError):
                    call.answer.set_exception(Refused(SPENT, 401))
            continued = {call.question.earlier for call in self._calls}
            answered = [(call, call.answer.result()) for call in self._calls if not call.answer.exception()]
            return {exchange: call.wave for call, exchange in answered if call.sent or exchange in continued}

    def _call_for(self, request: ChatRequest) -> Call:
        """The earlier call that a request retries, or else a new one."""
        if self._closed:
            raise Refused(SPENT, 401)
        self._remark_on(request)
        question = self._history.place(request)
        repeats = self._repeats[key := question.key]
        if lost := [call for call in repeats if not (call.sent or call.clients)]:
            return lost[0]
        if request.retry and repeats:
            return repeats[-1]
        self._wave += not any(call.clients for call in self._unanswered)
        call = self._begin(question, derive_seed(self._seed, key, len(repeats)))
        repeats.append(call)
        return call

    def _begin(self, question: Question, seed: int) -> Call:
        limits, policy, call = self._limits, self._policy, Call(question, self._wave)
        if len(self._calls) >= limits.max_turns:
            raise self._run_out("max_turns", f"The episode has had its {limits.max_turns} replies (--max-turns).")
        if self._calls and self._own_seconds + self.silent_for() > (limits.episode_timeout or math.inf):
            raise self._run_out("timeout", f"The episode has had its {limits.episode_timeout:g} s.")
        call.answer.set_running_or_notify_cancel()  # So that a client that leaves does not cancel it.
        start: Callable[[], None]
        if isinstance(policy, Model):
            try:
                draft = Draft(policy, question, seed, stream := self._streams.pop(question.earlier, object()))
            except Exhausted as error:
                raise self._run_out("max_tokens", str(error)) from None
            start = partial(self._submit, draft.sampling, partial(self._answer, call, draft.finish, stream))
        else:
            write = partial(self._scripted, policy, question, seed)
            start = threading.Thread(target=self._answer, args=(call, write, None), daemon=True).start
        if self.ran_out and self.ran_out.wave < call.wave:  # The agent has made room, and goes on.
            self.ran_out = None
        self._own_seconds += 0 if self._unanswered else self.silent_for()
        self._since = time.monotonic()
        self._calls.append(call)
        self._unanswered.add(call)
        start()
        return call

    def _scripted(self, script: Script, question: Question, seed: int) -> Exchange:
        before = question.earlier.conversation() if question.earlier else []
        if (reply := script(Env(), [*before, *question.shown])) is None:
            raise self._run_out("max_tokens", "The messages overflow the policy's context.")
        return scripted(question, reply, seed, self._limits.stop)

    def _answer(self, call: Call, write: Callable[[], Exchange], stream: object) -> None:
        try:
            exchange = write()
            self._streams[exchange] = stream
            settle = partial(call.answer.set_result, exchange)
        except Exhausted as error:
            settle = partial(call.answer.set_exception, error)
        except BaseException as error:
            self.failure = error
            settle = partial(call.answer.set_exception, Refused("The policy failed, which ends the episode."))
        with self._lock, suppress(InvalidStateError):
            self._unanswered.remove(call)
            self._since = time.monotonic()
            settle()

    def _run_out(self, outcome: Outcome, reason: str) -> Exhausted:
        self.ran_out = RanOut(outcome, reason, self._wave)
        return Exhausted(reason)

    def _remark_on(self, request: ChatRequest) -> None:
        """Say once in a run what its requests ask for in vain."""
        notices = {}
        if overruled := sorted([*request.sampling, *["model"] * (request.model not in ("", MODEL))]):
            notices["sampling"] = f"The agent's requests set {', '.join(overruled)}. In a run, the run's settings win."
        if not isinstance(self._policy, Model) and (request.forced_tool or request.tool_choice == "required"):
            notices["forced"] = "The agent forces a tool call, which a script or an endpoint is not held to."
        for subject in notices.keys() - self._noticed:
            self._noticed.add(subject)
            log.warning(notices[subject])
