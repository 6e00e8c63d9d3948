"""A run's agent, and each of its episodes from the key to the result."""

import copy
import json
import math
import re
import secrets
import time
import traceback
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ...core.env import Context
from ...core.episode import RAN_OUT, Episode
from ...core.errors import UsageError
from ...core.images import with_paths
from ...core.messages import Message
from ...core.progress import log
from ...core.scrubbing import SCRUBBED
from ...core.settings import RolloutSettings
from ...sandbox.base import Sandbox
from ...sandbox.choose import open_sandbox
from ..gateway.request import Refused, Responder
from ..play import Cancelled
from ..players import Model, Script
from ..sight import remark_on_unshown
from .calls import SPENT, Calls, Submit
from .llm import LLM
from .running import AgentFailed, Running
from .transcript import last_of, with_exchanges

POLL_SECONDS = 0.2
KEY_PREFIX = "grpoctl-"
KEY = re.compile(rf"{KEY_PREFIX}[0-9a-f]{{32}}")
NEVER_CALLED = (
    "The agent ended without a reply from the policy. Give its client llm.base_url and llm.api_key, "
    "or in a command, $OPENAI_BASE_URL and $OPENAI_API_KEY."
)
AFTER_CUT_OFF = (
    "The agent's last reply was cut off. If that made it fail, raise --max-new-tokens, or catch the error and return "
    "a low reward: nothing is learnt from an error."
)
NUMBER_AND_REWARD = (
    "The agent returns a number, which is paid as a reward on top of the grade. If it is the agent's answer, "
    "return it as a string."
)
LAST_LINE_ONLY = (
    "The agent's answer is only the last line of its last reply, and only that is graded. A command that prints "
    "nothing has the whole reply graded."
)

Start = Callable[[dict[str, Any], LLM], Running]


class Agent:
    """Plays episodes, any number at once, in place of an environment. `graded`: the run has a reward or a judge."""

    url: str

    def __init__(self, start: Start, limits: RolloutSettings, context: Context, graded: bool) -> None:
        self._start, self._limits, self._context, self._graded = start, limits, context, graded
        self._playing: dict[str | None, Calls] = {}
        self._noticed: set[str] = set()

    def authorise(self, key: str | None) -> Responder:
        if (calls := self._playing.get(key)) is None:
            raise Refused(SPENT, 401)
        return calls.respond

    def play(
        self, blank: Episode, policy: Model | Script, seed: int, submit: Submit, cancelled: Callable[[], bool]
    ) -> Episode:
        """Play to the end. Any failure but the user's own mistake comes back as an episode with outcome `error`."""
        began, key = time.monotonic(), KEY_PREFIX + secrets.token_hex(16)
        calls = self._playing[key] = Calls(policy, self._limits, seed, submit, self._noticed)
        result, error = None, None
        with ExitStack() as sandboxes:
            llm = LLM(f"{self.url}/v1", self.url, key, partial(self._open_sandbox, key, sandboxes))
            try:
                result = self._result(self._start(copy.deepcopy(with_paths(blank.task.data)), llm), calls, cancelled)
            except AgentFailed as failure:
                error = str(failure)
            except OSError:  # Its process could not start.
                error = traceback.format_exc()
            finally:
                del self._playing[key]
                waves = calls.close()
        episode = with_exchanges(blank, waves, result if isinstance(result, str) else None)
        remark_on_unshown(episode)
        if waves:
            self._remark_on(result, last_of(waves).reply.text)
        if waves and last_of(waves).reply.cut_off:
            episode = replace(episode, outcome="max_tokens")
        try:
            episode = self._scored(episode, calls, result, error)
        except AgentFailed as failure:
            episode = replace(episode, outcome="error", error=str(failure), graded=True)
        return _without_keys(replace(episode, seconds=time.monotonic() - began))

    def _result(self, running: Running, calls: Calls, cancelled: Callable[[], bool]) -> object:
        limit = self._limits.turn_timeout
        while not wait([running.ended], POLL_SECONDS).done:
            if cancelled():
                running.stop()
                raise Cancelled
            if calls.failure or calls.silent_for() > limit:
                cause = f"TimeoutError: the agent neither called the model nor ended within {limit:g} s"
                raise AgentFailed(f"{running.stop().rstrip()}\n{cause} (rollout.turn_timeout)".lstrip())
        return running.ended.result()

    def _remark_on(self, result: object, last_reply: str) -> None:
        """Say once in a run what is likely a mistake in what the agent gives back."""
        before, _, last_line = last_reply.strip().rpartition("\n")
        likely = {
            NUMBER_AND_REWARD: self._graded and type(result) in (int, float),
            LAST_LINE_ONLY: before and isinstance(result, str) and result == last_line,
        }
        for notice in {notice for notice, applies in likely.items() if applies} - self._noticed:
            self._noticed.add(notice)
            log.warning(notice)

    def _scored(self, episode: Episode, calls: Calls, result: Any, error: str | None) -> Episode:
        """Give the episode the outcome and the reward that follow from how the agent ended, or raise `AgentFailed`."""
        if isinstance(calls.failure, UsageError):
            raise calls.failure
        if calls.failure:
            raise AgentFailed("".join(traceback.format_exception(calls.failure)))
        if calls.ran_out:
            episode = replace(episode, outcome=calls.ran_out.outcome, info={RAN_OUT: calls.ran_out.reason})
        elif error:
            raise AgentFailed(f"{AFTER_CUT_OFF}\n{error}" if episode.outcome == "max_tokens" else error)
        elif not episode.messages:
            raise AgentFailed(NEVER_CALLED)
        if not isinstance(result, str | None):
            is_bool = type(result).__name__ == "bool"  # NumPy's too.
            return replace(episode, reward=_reward(result), success=bool(result) if is_bool else None)
        if not (self._graded or calls.ran_out):
            cure = "Return a number, or add --reward."
            raise AgentFailed(f"The agent returned {result!r:.60}, and nothing grades it. {cure}")
        return episode

    def _open_sandbox(self, key: str, held: ExitStack, *args: Any, **options: Any) -> Sandbox:
        held.callback(_close, sandbox := open_sandbox(self._context, *args, **options))
        if key not in self._playing:  # The episode has ended meanwhile.
            sandbox.close()
            raise Cancelled
        return sandbox


def _close(sandbox: Sandbox) -> None:
    try:
        sandbox.close()
    except Exception as error:  # The episode is over and its score stands.
        log.warning(f"Closing an agent's sandbox failed: {error!r}")


def _reward(result: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if math.isfinite(result):
            return float(result)
    raise AgentFailed(f"The agent returned {result!r:.100}, which is not a finite number, a string or None.")


def _without_keys(episode: Episode) -> Episode:
    text = json.dumps([episode.error, *(message.to_dict() for message in episode.messages)], default=str)
    error, *messages = json.loads(KEY.sub(SCRUBBED, text))
    return replace(episode, messages=tuple(map(Message.of, messages)), error=error)
