"""Inside a worker process: load the reward functions, then answer calls. Every message is a line of JSON."""

import asyncio
import errno
import selectors
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...core.env import Context
from ...core.errors import UsageError
from ...core.settings import DataSettings, SandboxSettings
from ...core.streams import survive_closed_streams
from ...inputs.code.loading import forbid_runs
from .call import Request, RewardCall
from .code import deserialized
from .process import Channel, fork_workers


def main(descriptor: int) -> None:
    survive_closed_streams(results=False)
    forbid_runs()
    del sys.argv[1:]
    control = fork_workers(socket.socket(fileno=descriptor))
    signal.signal(signal.SIGINT, lambda *_: None)
    # One event loop for all calls, because an async client stays bound to the loop on which it was first used.
    with asyncio.Runner() as runner, suppress(EOFError, ConnectionError):
        _Server(control, runner).serve()


class _Server:
    """Answers calls on the main thread, where signals work. A plain one runs outside the loop, and may run its own."""

    def __init__(self, control: socket.socket, runner: asyncio.Runner) -> None:
        self._control, self._runner = control, runner
        self._calls: dict[str, RewardCall] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._selector = selectors.DefaultSelector()
        self._selector.register(control, selectors.EVENT_READ)

    def serve(self) -> None:
        """Answer requests until the parent hangs up."""
        while True:
            if self._tasks:
                self._runner.run(_readable(self._selector.fileno()))  # type: ignore[attr-defined,unused-ignore]
            for ready, _ in self._selector.select():
                if ready.fileobj is self._control:
                    channel = Channel.accept(self._control)
                    self._selector.register(channel.socket, selectors.EVENT_READ, channel)
                else:
                    self._take(ready.data.receive(), ready.data)

    def _take(self, message: dict[str, Any], channel: Channel) -> None:
        if "load" in message:
            channel.send(self._load(**message["load"]))
            return
        if "check" in message:
            channel.send({"faults": list(map(self._calls[message["check"]].fault, message["rows"]))})
            return
        request = Request(**message["call"])
        if (call := self._calls[request.name]).needs.is_async:
            task = self._runner.get_loop().create_task(_answer_later(call, request, channel))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        else:
            with _reporting(channel):
                channel.send({"scores": [vars(score) for score in call(request, self._runner)]})

    def _load(self, functions: list[dict[str, Any]], context: dict[str, Any], at_once: int) -> dict[str, Any]:
        self._runner.get_loop().set_default_executor(ThreadPoolExecutor(at_once + 4))  # For `asyncio.to_thread`.
        context |= {
            "cache": Path(context["cache"]),
            "data": DataSettings(**context["data"]),
            "sandbox": SandboxSettings(**context["sandbox"]),
        }
        try:
            for function in functions:
                name = function["name"]
                self._calls[name] = RewardCall(name, deserialized(function), function["args"], Context(**context))
        except UsageError as error:
            return {"refused": str(error)}
        return {"needs": {name: asdict(call.needs) for name, call in self._calls.items()}}


async def _answer_later(call: RewardCall, request: Request, channel: Channel) -> None:
    with _reporting(channel):
        channel.send({"scores": [vars(score) for score in await call.awaited(request)]})


async def _readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


@contextmanager
def _reporting(channel: Channel) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # Also `sys.exit` in the function.
        channel.send({"raised": _user_traceback(error), "out_of_memory": _out_of_memory(error)})


def _out_of_memory(error: BaseException) -> bool:
    """Whether Python, the system or torch reports a lack of memory, also beneath a library's own exception."""
    return any(
        isinstance(cause, MemoryError)
        or getattr(cause, "errno", None) == errno.ENOMEM
        or (isinstance(cause, RuntimeError) and any(s in str(cause) for s in ("out of memory", "allocate memory")))
        for cause in (error, error.__cause__ or error.__context__)
    )


def _user_traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_next and Path(frames.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))[-8000:].rstrip()
