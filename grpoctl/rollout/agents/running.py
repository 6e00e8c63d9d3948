"""An agent at work on one episode: a function on a thread or an event loop, or a command in its own session."""

import asyncio
import ctypes
import functools
import inspect
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from io import BufferedReader
from typing import IO, Any, Protocol, cast

import psutil

from ...core.errors import UsageError
from ..play import Cancelled
from .llm import LLM
from .processes import MARK, kill, kill_group, kill_marked, started_by

STOP_SECONDS = 1.0
STDOUT_BYTES, STDERR_BYTES = 2**20, 2**14
ASYNC_THREADS = 256


class AgentFailed(Exception):
    """Holds the traceback or the stderr, with the cause as its last line."""


class Running(Protocol):
    ended: Future[object]
    """What the agent returned, or `AgentFailed`, or a `UsageError` that it met."""

    def stop(self) -> str:
        """End an agent that is still at work, and say what it was doing."""


class RunningFunction:
    """Calls a function. Processes that it leaves go into `strays`, since later episodes may share them."""

    def __init__(
        self, function: Callable[..., object], strays: set[psutil.Process], row: dict[str, Any], llm: LLM
    ) -> None:
        self.ended: Future[object] = Future()
        self._strays, self._lock, self._stopped = strays, threading.Lock(), False
        self._task: asyncio.Task[Any] | None = None
        self._thread = threading.Thread(target=self._call, args=(functools.partial(function, row, llm),), daemon=True)
        self._thread.start()

    def stop(self) -> str:
        with self._lock:  # While it is held, the agent's thread cannot end, and so leave its id to another.
            self._stopped, task = True, self._task
            if self.ended.done():
                return ""
            if task is None:
                return _interrupt(self._thread)
            if asyncio.current_task(task.get_loop()) is task:  # It blocks the loop, so later episodes get another.
                _shared_loop.cache_clear()
                return _interrupt(self._thread)
        task.get_loop().call_soon_threadsafe(task.cancel)
        return str(self.ended.exception() or "") if wait([self.ended], STOP_SECONDS).done else ""

    def _call(self, function: Callable[[], object]) -> None:
        try:
            result = function()
            if inspect.isawaitable(result):
                with _starting_loop:
                    asyncio.run_coroutine_threadsafe(self._await(result), _shared_loop())
            else:
                self._end(result)
        except BaseException as error:  # Also sys.exit().
            kill(started_by(threading.get_native_id()))
            self._end(error=error)

    async def _await(self, awaitable: Awaitable[object]) -> None:
        try:
            with self._lock:
                self._task, self._thread = asyncio.current_task(), threading.current_thread()
            if self._stopped and self._task:
                self._task.cancel()
            self._end(await awaitable)
        except BaseException as error:
            self._end(error=error)

    def _end(self, result: object = None, error: BaseException | None = None) -> None:
        self._strays.update(started_by(threading.get_native_id()))
        with self._lock:
            if self.ended.done():
                return
            if error is None:
                self.ended.set_result(result)
            elif isinstance(error, UsageError):
                self.ended.set_exception(error)
            else:
                own = error.__traceback__ and error.__traceback__.tb_next
                self.ended.set_exception(AgentFailed("".join(traceback.format_exception(None, error, own))))


_starting_loop = threading.Lock()


@functools.cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    """The loop of all async agents. Frameworks keep one HTTP client for the process, which is bound to its loop."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(ASYNC_THREADS))
    threading.Thread(target=loop.run_forever, name="agents", daemon=True).start()
    return loop


def _interrupt(thread: threading.Thread) -> str:
    """Give a thread's stack, raise in it as soon as it runs Python again, and end the processes that it started."""
    frame, children = sys._current_frames().get(thread.ident or 0), started_by(thread.native_id)
    if frame is None or not thread.is_alive():
        return ""
    stack = traceback.extract_stack(frame)
    ours = max((place for place, entry in enumerate(stack) if entry.filename == __file__), default=-1)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Cancelled))
    kill(children)
    return "Traceback (most recent call last):\n" + "".join(traceback.format_list(stack[ours + 1 :]))


class RunningCommand:
    """Runs a shell command in `folder`. Whatever it started ends with it."""

    def __init__(self, command: str, folder: str | None, mark: str, row: Mapping[str, Any], llm: LLM) -> None:
        self.ended: Future[object] = Future()
        self._mark = f"{mark}/{secrets.token_hex(8)}"
        # Anthropic's clients would send that token beside the key.
        variables = {name: value for name, value in os.environ.items() if name != "ANTHROPIC_AUTH_TOKEN"} | {
            "OPENAI_BASE_URL": llm.base_url,
            "OPENAI_API_KEY": llm.api_key,
            "ANTHROPIC_BASE_URL": llm.anthropic_base_url,
            "ANTHROPIC_API_KEY": llm.api_key,
            MARK: self._mark,
        }
        with tempfile.TemporaryFile() as stdin:  # Unlike a pipe, it need not be read.
            stdin.write(json.dumps(row, default=str).encode() + b"\n")
            stdin.seek(0)
            pipe = subprocess.PIPE
            self._process = process = subprocess.Popen(
                command, shell=True, cwd=folder, env=variables, stdin=stdin, stdout=pipe, stderr=pipe,
                start_new_session=True,
            )  # fmt: skip
        self._stdout, self._stderr = _Tail(process.stdout, STDOUT_BYTES), _Tail(process.stderr, STDERR_BYTES)
        threading.Thread(target=self._wait, daemon=True).start()

    def stop(self) -> str:
        self._kill()
        return self._stderr.text()

    def _kill(self) -> None:
        kill_marked(self._mark)
        kill_group(self._process.pid)

    def _wait(self) -> None:
        status = self._process.wait()
        self._kill()
        if not status:
            last = self._stdout.text().rstrip().rpartition("\n")[2]
            return self.ended.set_result(last or None)
        before, _, last = self._stderr.text().rstrip().rpartition("\n")
        how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        return self.ended.set_exception(AgentFailed(f"{before}\nThe agent's command {how}. {last}".strip()))


class _Tail:
    """Drains a pipe, and keeps the end of what came through."""

    def __init__(self, pipe: IO[bytes] | None, size: int) -> None:
        self._kept = b""
        self._reader = threading.Thread(target=self._read, args=(cast(BufferedReader, pipe), size), daemon=True)
        self._reader.start()

    def text(self) -> str:
        self._reader.join(5 * STOP_SECONDS)  # A process that shed its mark and its session may hold the pipe for ever.
        return self._kept.decode(errors="replace")

    def _read(self, pipe: BufferedReader, size: int) -> None:
        with pipe:
            while chunk := pipe.read1():
                self._kept = (self._kept + chunk)[-size:]
