"""One episode, from reset to close."""

import json
import math
import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ..core.env import Env, Step
from ..core.episode import Episode, Outcome, Turn
from ..core.errors import UsageError
from ..core.messages import Message, with_system
from ..core.progress import log
from ..core.settings import RolloutSettings
from .players import Player
from .sight import remark_on_unshown
from .tools import Tools, read_plain, with_tools

T = TypeVar("T")


class Cancelled(BaseException):
    """Unwinds an episode that is no longer wanted."""


class Play:
    """Plays one episode, filling in `blank`, which so far has only its task and its place."""

    def __init__(self, blank: Episode, limits: RolloutSettings) -> None:
        self.blank, self.limits = blank, limits
        self.env: Env | None = None
        self.called_at: float | None = None
        self.cancelled = False
        self.result: Episode | None = None
        self._messages: list[Message] = []
        self._turns: list[Turn] = []
        self._steps: list[Step] = []
        self._restarts: list[int] = []
        self._prompt_messages = 0
        self._began = time.monotonic()

    def run(self, make_env: Callable[[], Env], make_player: Callable[[Env], Player]) -> Episode:
        """Play to the end. Any failure but the user's own mistake comes back as an episode with outcome `error`."""
        try:
            self.env = env = self.call(make_env)
            self.result = self._scored(self._converse(env, make_player(env)), env.rewarded)
            remark_on_unshown(self.result)
        except (UsageError, Cancelled, KeyboardInterrupt):
            raise
        except BaseException:  # Also sys.exit(), and asyncio's CancelledError.
            self.result = self.failed(traceback.format_exc())
        finally:
            self.close()
        return self.result

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call the environment or a script, under the engine's time limit for a turn."""
        if self.cancelled:
            raise Cancelled
        return self._watched(function, *args)

    def close(self) -> None:
        env, self.env = self.env, None
        try:
            if env is not None:
                self._watched(env.close)
        except BaseException as error:  # The episode is over and its score stands.
            log.warning(f"The environment's close() failed: {error!r}")

    def failed(self, error: str) -> Episode:
        return replace(self._transcript(), outcome="error", error=error, graded=True)

    def _watched(self, function: Callable[..., T], *args: Any) -> T:
        self.called_at = time.monotonic()
        try:
            return function(*args)
        finally:
            self.called_at = None

    def _converse(self, env: Env, player: Player) -> Outcome:
        shown, restart = self._prompt(_messages(self.call(env.reset, self.blank.task.own), "reset()"), env.tools), True
        if not shown:
            raise ValueError("reset() returned no messages")
        self._messages += shown
        self._prompt_messages = len(shown)
        outcome: Outcome = "max_turns"
        deadline = self._began + (self.limits.episode_timeout or math.inf)
        for turn in range(self.limits.max_turns):
            if turn and time.monotonic() > deadline:
                outcome = "timeout"
                break
            asked = time.monotonic()
            if (reply := player.reply(shown, restart)) is None:
                outcome = "max_tokens"
                break
            deadline += time.monotonic() - asked  # How busy the sampler is must not decide an episode's score.
            self._messages.append(reply.message)
            self._turns += [reply.turn] if reply.turn else []
            heard = reply.parsed or (read_plain(reply.text) if env.tools else self._messages[-1])
            step = self._take(self.call(env.step, heard), "step()", env.tools)
            if step.done:
                return "max_tokens" if reply.cut_off else "finished"
            shown, restart = list(step.messages), step.restart
        self._take(self.call(env.stop), "stop()")
        return outcome

    def _prompt(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        return with_tools(with_system(messages, self.limits.system), tools)

    def _take(self, value: object, source: str, tools: Tools = ()) -> Step:
        step = _checked(value, source)
        step = replace(step, messages=self._prompt(step.messages, tools)) if step.restart else step
        self._restarts += [len(self._messages)] if step.restart else []
        self._messages += step.messages
        self._steps.append(step)
        return step

    def _transcript(self) -> Episode:
        return replace(
            self.blank,
            messages=tuple(self._messages),
            turns=tuple(self._turns),
            prompt_messages=self._prompt_messages,
            restarts=tuple(self._restarts),
            info={key: value for step in self._steps for key, value in step.info.items()},
            seconds=time.monotonic() - self._began,
        )

    def _scored(self, outcome: Outcome, rewarded: bool) -> Episode:
        parts: Counter[str] = Counter()
        for step in self._steps:
            parts.update(step.parts)
        verdicts = [bool(step.success) for step in self._steps if step.success is not None]
        return replace(
            self._transcript(),
            outcome=outcome,
            reward=math.fsum(step.reward for step in self._steps) if rewarded else None,
            parts=dict(parts),
            success=verdicts[-1] if verdicts else None,
        )


def _checked(step: object, source: str) -> Step:
    """Validate a step, and give a copy that can be summed and stored and that the environment cannot change."""
    if not isinstance(step, Step):
        raise TypeError(f"{source} must return a grpoctl.Step, not {step!r:.100}")
    for name, flag in {"done": step.done, "restart": step.restart, "success": step.success}.items():
        if flag not in (True, False, None):
            raise TypeError(f"{source} gave {flag!r:.100} as {name}, which is not True or False")
    if step.restart and not (step.messages or step.done):
        raise ValueError(f"{source} gave restart=True without the messages of the next prompt")
    parts = _named(step.parts, "parts", source)
    return replace(
        step,
        messages=_messages(step.messages, source),
        reward=_number(step.reward, "reward", source),
        parts={name: _number(value, f"the part {name!r}", source) for name, value in parts.items()},
        info=_named(step.info, "info", source),
    )


def _number(value: Any, name: str, source: str) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise ValueError(f"{source} gave {value!r:.100} as {name}, which is not a finite number")
    return float(value)


def _named(value: object, name: str, source: str) -> dict[str, Any]:
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise TypeError(f"{source} gave {value!r:.100} as {name}, which is not a dict with strings as keys")
    try:
        json.dumps(dict(value), default=str)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{source} gave {name} that cannot be stored as JSON: {error}") from error
    return dict(value)


def _messages(value: Sequence[Message], source: str) -> list[Message]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{source} must give a list of messages, not {value!r:.100}")
    return [replace(m, extra=_named(m.extra, "a message's extra keys", source)) for m in map(Message.of, value)]
