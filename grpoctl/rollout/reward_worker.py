"""The process in which reward functions run, and the parent's handle on it. All that comes back is JSON."""

import asyncio
import base64
import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from dataclasses import asdict
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from ..core.env import Context
from ..core.errors import RunError, UsageError
from ..core.settings import DataSettings, RewardSettings, SandboxSettings
from ..inputs.loading import RunRequested, forbid_runs, loading
from ..inputs.objects import is_object
from ..inputs.pickling import pickled
from ..inputs.plugins import RewardSpec, absolute, find_reward, live
from ..inputs.user_code import read_source, split_spec
from .reward_call import Needs, Request, RewardCall, Score

_BOOT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"

# `read` returns when the parent is gone, however it died. A thread in the worker could not act while C code holds the
# interpreter's lock, and Linux's parent-death signal would fire when the thread that started the worker ends.
_WATCHDOG = 'read line; kill -9 -"$0"'


class CallFailed(Exception):
    """A call raised, crashed its process or ran out of time. The message is for the episode's `error`."""


class CallTimedOut(CallFailed):
    pass


class RewardWorker:
    """Runs one call at a time, and starts a new process after one that timed out or crashed."""

    def __init__(self, specs: list[RewardSpec], settings: RewardSettings, context: Context) -> None:
        self._timeout = settings.timeout
        self._setup = {
            "functions": [_pin(spec) | {"args": settings.args.get(spec.name, {})} for spec in specs],
            "context": vars(context) | {"data": context.data.model_dump(), "sandbox": context.sandbox.model_dump()},
        }
        self._lock = threading.Lock()
        self._closed = False
        self._process: _Process | None = None
        self.needs = {name: Needs(**needs) for name, needs in self._start()["needs"].items()}

    def call(self, request: Request) -> list[Score]:
        with self._lock:
            if self._process is None and not self._closed:
                try:
                    self._start()
                except UsageError as error:
                    raise CallFailed(f"The reward {request.name} did not load again: {error}") from error
            if self._process is None or self._closed:
                raise RunError("The reward functions were closed.")
            try:
                answer = self._process.ask(vars(request), self._timeout)
            except BaseException as error:  # Also Ctrl-C: a late answer must not be taken for the next call's.
                raise self._failure(request.name, error, self._stop()) from None
        if "raised" in answer:
            raise CallFailed(f"The reward {request.name} raised:\n{answer['raised']}")
        return [Score(**score) for score in answer["scores"]]

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()  # Ends a call in progress, which holds the lock.
        with self._lock:
            self._stop()

    def _failure(self, name: str, error: BaseException, status: int | None) -> BaseException:
        if not isinstance(error, OSError | EOFError):
            return error
        if self._closed:
            return RunError("The reward functions were closed.")
        if isinstance(error, TimeoutError):
            return CallTimedOut(f"The reward {name} took over {self._timeout:g} s (--set reward.timeout=SECONDS).")
        return CallFailed(f"The reward {name} crashed its process (status {status}).")

    def _start(self) -> Any:
        self._process = _Process()
        try:
            answer = self._process.ask(self._setup, None)  # No limit: a function's file may load a large model.
        except (OSError, EOFError) as error:
            raise UsageError(f"Loading the reward functions crashed their process (status {self._stop()}).") from error
        except BaseException:
            self._stop()
            raise
        if "refused" in answer:
            self._stop()
            raise UsageError(answer["refused"])
        return answer

    def _stop(self) -> int | None:
        process, self._process = self._process, None
        return process.close() if process else None


class _Process:
    """In a session of its own, so that Ctrl-C does not reach it and its children die with it."""

    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._worker = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a function prints must stay out of `--json` output.
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, str(self._worker.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def ask(self, message: object, timeout: float | None) -> Any:
        _send(self._pipe, message)
        if not self._pipe.poll(timeout):
            raise TimeoutError
        return json.loads(self._pipe.recv_bytes())

    def kill(self) -> None:
        if self._worker.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._worker.pid, signal.SIGKILL)

    def close(self) -> int:
        self.kill()
        self._watchdog.kill()
        self._watchdog.communicate()
        self._pipe.close()
        return self._worker.wait()


def _pin(spec: RewardSpec) -> dict[str, Any]:
    """The function as it is now goes to every worker, so that editing its file during a run changes no grade."""
    if (function := live(spec.target)) is None:
        return _in_file(spec.name, spec.target)
    try:
        return {"name": spec.name, "pickle": base64.b64encode(pickled(function)).decode()}
    except Exception as error:  # It holds a lock or a connection, say, which its file can make again.
        if not (target := _home_of(function) if is_object(spec.target) else spec.target):
            raise _cannot_travel(spec.name, error) from error
        return _in_file(spec.name, target)


def _in_file(name: str, target: str) -> dict[str, Any]:
    file = split_spec(target)
    return {"name": name, "target": absolute(target), "source": read_source(file[0]).decode("latin-1") if file else ""}


def _home_of(function: Any) -> str | None:
    """The spec of a function that stands at the top level of a file."""
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if module is None or getattr(module, name, None) is not function or not getattr(module, "__file__", None):
        return None
    return f"{module.__name__ if module.__package__ and module.__name__ != '__main__' else module.__file__}:{name}"


def _cannot_travel(name: str, error: BaseException) -> UsageError:
    return UsageError(
        f"The reward {name} runs in a process of its own, for its time limit, and cannot be copied there: {error!r}\n"
        "Make what it uses, such as a client, on its first call: in a function under @functools.cache."
    )


def _send(pipe: Connection, message: object) -> None:
    pipe.send_bytes(json.dumps(message, default=str).encode())


def serve(descriptor: int) -> None:
    """The worker's life: load the functions, then answer calls until the parent hangs up."""
    signal.signal(signal.SIGINT, lambda *_: None)
    forbid_runs()
    os.set_inheritable(descriptor, False)
    del sys.argv[1:]
    # One event loop for all calls, because an async client stays bound to the loop on which it was first used.
    with Connection(descriptor) as pipe, asyncio.Runner() as runner, contextlib.suppress(EOFError, ConnectionError):
        try:
            calls = _load(json.loads(pipe.recv_bytes()))
        except UsageError as error:
            _send(pipe, {"refused": str(error)})
            return
        _send(pipe, {"needs": {name: asdict(call.needs) for name, call in calls.items()}})
        while True:
            request = Request(**json.loads(pipe.recv_bytes()))
            try:
                _send(pipe, {"scores": [vars(score) for score in calls[request.name](request, runner)]})
            except BaseException as error:  # Also `sys.exit` in the function.
                _send(pipe, {"raised": _user_traceback(error)})


def _load(setup: dict[str, Any]) -> dict[str, RewardCall]:
    fields = setup["context"]
    fields |= {
        "cache": Path(fields["cache"]),
        "data": DataSettings(**fields["data"]),
        "sandbox": SandboxSettings(**fields["sandbox"]),
    }
    calls = {}
    for function in setup["functions"]:
        calls[function["name"]] = RewardCall(function["name"], _found(function), function["args"], Context(**fields))
    return calls


def _found(function: dict[str, Any]) -> Any:
    if "pickle" not in function:
        return find_reward(function["target"], function["source"].encode("latin-1"))
    try:
        with loading():
            return pickle.loads(base64.b64decode(function["pickle"]))
    except (Exception, RunRequested) as error:
        raise _cannot_travel(function["name"], error) from error


def _user_traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_next and Path(frames.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))[-8000:].rstrip()
