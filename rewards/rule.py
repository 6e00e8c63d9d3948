"""What the built-in rewards share: TRL's signature around a score for one reply."""

import json
import resource
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ConfigDict

from grpoctl import Message

OPTIONS = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

_SPARE_BYTES = 512 << 20


@dataclass(frozen=True)
class Reply:
    """The policy's last message, the count of tokens that it sampled, and its task's columns."""

    message: Message
    tokens: int
    row: Mapping[str, Any]


class Rule:
    """A subclass is a dataclass whose fields are its `--reward-arg` options. Scores run from 0 to 1."""

    def __call__(
        self, completions: Sequence[Any], completion_ids: Sequence[Sequence[int]] = (), **columns: Any
    ) -> list[float | None]:
        scores = []
        for index, completion in enumerate(completions):
            row = {name: values[index] for name, values in columns.items() if isinstance(values, list)}
            scores.append(
                self.score(Reply(last_reply(completion), len(completion_ids[index]) if completion_ids else 0, row))
            )
        return scores

    @property
    def checked_columns(self) -> list[str]:
        """Those that `check_row` is given."""
        return []

    def check_row(self, row: Mapping[str, Any]) -> None:
        """Raise ValueError for a row against which no reply could be scored. It runs before any weights load."""

    def score(self, reply: Reply) -> float | None:
        raise NotImplementedError


class _OutOfTime(BaseException):
    """Not an `Exception`, which libraries would swallow."""


def holds_within(seconds: float, test: Callable[[], object]) -> bool:
    """Whether `test` is true. A reply that makes it run out of time, stack or memory has failed it.

    The clock is CPU time, so that a busy machine changes no score. Only the main thread has one.
    """

    def expire(*_: object) -> NoReturn:
        raise _OutOfTime

    if threading.current_thread() is not threading.main_thread():
        return bool(test())
    before = signal.signal(signal.SIGPROF, expire)
    try:
        with _memory_capped():
            try:
                signal.setitimer(signal.ITIMER_PROF, seconds, 0.1)  # It repeats, in case of a bare `except`.
                return bool(test())
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
    except (_OutOfTime, RecursionError, MemoryError, OverflowError):
        return False
    finally:
        signal.signal(signal.SIGPROF, before)


@contextmanager
def _memory_capped() -> Iterator[None]:
    """On Linux. Rounding `2.5^{10^{10}}` asks for gigabytes in one step, which no timer can interrupt."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if (pages := Path("/proc/self/statm")).exists():
        cap = int(pages.read_text().split()[0]) * resource.getpagesize() + _SPARE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def strict_json(text: str) -> Any:
    """Raises ValueError for what is not JSON, and for NaN and repeated keys, which Python would let pass."""

    def refuse(word: str) -> NoReturn:
        raise ValueError(f"{word} is not JSON")

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return found if len(found := dict(pairs)) == len(pairs) else refuse("a repeated key")

    try:
        return json.loads(text, parse_constant=refuse, object_pairs_hook=unique)
    except RecursionError:
        refuse("such deep nesting")


def last_reply(completion: str | Sequence[Mapping[str, Any]]) -> Message:
    """The policy's last message in one of TRL's completions."""
    if isinstance(completion, str):
        return Message("assistant", completion)
    return next((Message.of(m) for m in reversed(completion) if m["role"] == "assistant"), Message("assistant", ""))
