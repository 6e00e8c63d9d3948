"""One worker: calls under their time limit, a new process after a fault, and no call blamed for another's."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ...core.errors import RunError, UsageError
from ...core.progress import log
from .call import Needs, Request, Score
from .process import Launcher, Process


class CallFailed(Exception):
    """A call raised, crashed its process or ran out of time. The message is for the episode's `error`."""


class CallTimedOut(CallFailed):
    pass


class NotLoaded(CallFailed):
    pass


@dataclass(eq=False)
class _Call:
    """A call in progress. It is `shared` once another has been in its process at the same time."""

    process: Process
    alone: bool
    shared: bool


class RewardWorker:
    """Calls functions in a process, which starts on first use and loads `setup`. Safe to share between threads."""

    def __init__(self, launcher: Launcher, setup: dict[str, Any], timeout: float) -> None:
        self._launcher, self._setup, self._timeout = launcher, setup, timeout
        self._process: Process | None = None
        self._faulty = False
        self._calls: list[_Call] = []
        self._queue, self._changed = threading.Lock(), threading.Condition()

    def load(self) -> dict[str, Needs]:
        self._process = Process(self._launcher)
        try:
            answer = self._process.ask({"load": self._setup}, None)  # No limit: a file may load a large model.
        except (OSError, EOFError) as error:
            raise UsageError(f"Loading the reward functions {_crash(self.stop())}") from error
        if "refused" in answer:
            self.stop()
            raise UsageError(answer["refused"])
        return {name: Needs(**needs) for name, needs in answer["needs"].items()}

    def call(self, request: Request, alone: bool = False) -> list[Score]:
        answer = self.ask(request.name, {"call": vars(request)}, alone)
        return [Score(**score) for score in answer["scores"]]

    def ask(self, name: str, message: dict[str, Any], alone: bool = False) -> dict[str, Any]:
        """Make a call. After a fault that may be another call's, it is made again, alone, in a new process."""
        answer = self._try(name, message, alone, last=False) or self._try(name, message, alone=True, last=True)
        if "raised" in answer:
            raise CallFailed(f"The reward {name} raised:\n{answer['raised']}")
        return answer

    def stop(self) -> int | None:
        process, self._process, self._faulty = self._process, None, False
        return process.close() if process else None

    def _try(self, name: str, message: dict[str, Any], alone: bool, last: bool) -> dict[str, Any]:
        """Make the call once. The answer is empty where a fault need not be this call's."""
        with self._admitted(name, alone) as call:
            try:
                answer: dict[str, Any] = call.process.ask(message, self._timeout)
            except (OSError, EOFError) as error:
                with self._changed:
                    self._faulty = True
                if self._launcher.closed:
                    raise RunError("The reward functions were closed.") from None
                if call.shared and isinstance(error, TimeoutError):
                    log.warning(
                        f"A call of {name} ran out of time beside others, so it is tried again alone. "
                        "If they hold each other up, lower --set reward.workers=N."
                    )
                if not last and (call.shared or isinstance(error, BrokenPipeError)):
                    return {}
                if isinstance(error, TimeoutError):
                    limit = f"{self._timeout:g} s (--set reward.timeout=SECONDS)"
                    raise CallTimedOut(f"The reward {name} took over {limit}.") from None
                raise CallFailed(f"The reward {name} {_crash(call.process.close())}") from None
            if answer.get("out_of_memory"):  # What earlier calls have kept would fail every later one.
                self._faulty = True
                return answer if last else {}
            return answer

    @contextmanager
    def _admitted(self, name: str, alone: bool) -> Iterator[_Call]:
        """Wait until the call may enter the process. A faulty one takes no more, and is killed when the last leaves."""
        with self._queue, self._changed:
            self._changed.wait_for(lambda: not self._calls or not (alone or self._faulty or self._calls[0].alone))
            if self._process is None:
                self._reload(name)
            assert self._process is not None
            call = _Call(self._process, alone, shared=bool(self._calls))
            if self._calls:
                self._calls[0].shared = True  # Any others have company already.
            self._calls.append(call)
        try:
            yield call
        finally:
            with self._changed:
                self._calls.remove(call)
                if self._faulty and not self._calls:
                    self.stop()
                self._changed.notify()

    def _reload(self, name: str) -> None:
        try:
            self.load()
        except UsageError as error:
            if self._launcher.closed:
                raise RunError("The reward functions were closed.") from None
            raise NotLoaded(f"The reward {name} did not load again: {error}") from error


def _crash(status: int | None) -> str:
    hint = " It was killed, as happens when memory runs out." if status == -signal.SIGKILL else ""
    return f"crashed its process (status {status}).{hint}"
