"""The host's side of a sandbox. A back end only has to start `inside.supervisor` somewhere and connect it."""

import contextlib
import functools
import marshal
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ..core.errors import RunError
from ..core.settings import SandboxSettings
from .base import Completed
from .inside.files import READ_BYTES

MB = 1 << 20
WORKDIR = "/work"
PATIENCE = 120.0
"""Seconds that the supervisor may take beyond a request's own time limit, before it counts as broken."""

_LOADER = """import marshal, sys
read = sys.stdin.buffer.read
sources, plan = marshal.loads(read(int.from_bytes(read(8), "big")))
for name, source in sources:
    module = sys.modules[name] = type(sys)(name)
    module.__package__ = "inside"
    exec(compile(source, name, "exec"), vars(module))
module.serve(plan)"""
PYTHON_ARGUMENTS = ("-I", "-S", "-c", _LOADER)
"""After a Python's path, these start a supervisor that reads its own source from stdin."""

_FIND_PYTHON = 'for p in python3 python .venv/bin/python; do command -v $p >/dev/null && exec $p "$@"; done'
IMAGE_COMMAND = ("sh", "-c", _FIND_PYTHON + "; echo The image has no Python. >&2; exit 1", "sh", *PYTHON_ARGUMENTS)


@dataclass(frozen=True)
class Layout:
    """Paths as the supervisor sees them. It watches `root` for disk use, and removes it at the end unless it is `/`."""

    workdir: str
    libraries: list[str]
    task_image: bool = False
    temporary: str = "/tmp"
    root: str = "/"
    user: int | None = None
    own_process_count: bool = False
    """Whether RLIMIT_NPROC counts this sandbox alone, and not everything that the user runs."""


@dataclass(frozen=True)
class Link:
    """A connection to a supervisor's stdin and stdout. `end` removes the sandbox and gives its last error output."""

    socket: socket.socket
    end: Callable[[], str]


def launch(command: Sequence[str], env: Mapping[str, str] | None, remove: Callable[[int], None]) -> Link:
    """Link to a local command. It ends when the link does; failing that, `remove` is called with its process id."""
    ours, theirs = socket.socketpair()
    errors = tempfile.TemporaryFile()  # noqa: SIM115 (`end` closes it)
    with theirs:
        both = theirs.fileno()
        # Its own session keeps the terminal's Ctrl-C from it.
        process = subprocess.Popen(command, stdin=both, stdout=both, stderr=errors, env=env, start_new_session=True)

    def end() -> str:
        # It holds the socket's other end until it exits, and waiting on that is quicker than polling.
        with errors, contextlib.suppress(OSError):
            with contextlib.suppress(OSError):
                ours.settimeout(10)
                while ours.recv(1 << 16):
                    pass
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            if process.returncode != 0:
                remove(process.pid)
                process.kill()
                process.wait()
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
            return errors.read().decode(errors="replace").strip()
        return ""

    return Link(ours, end)


@functools.cache
def _sources() -> list[tuple[str, str]]:
    folder = Path(__file__).with_name("inside")
    names = ("files", "watch", "prepare", "supervisor")
    return [("inside", ""), *((f"inside.{name}", (folder / f"{name}.py").read_text("utf-8")) for name in names)]


def _plan(layout: Layout, settings: SandboxSettings) -> dict[str, Any]:
    memory, disk = settings.memory_mb * MB, settings.disk_mb * MB
    rlimits = {"RLIMIT_CORE": 0, "RLIMIT_FSIZE": disk}
    if sys.platform == "linux" or layout.root == "/":  # macOS refuses this one.
        rlimits["RLIMIT_DATA"] = memory
    if layout.own_process_count:
        rlimits["RLIMIT_NPROC"] = settings.processes
    limits = {"memory": memory, "disk": disk, "processes": settings.processes, "output": settings.output_kb << 10}
    return {**asdict(layout), **limits, "rlimits": rlimits}


class Supervised:
    """A `Sandbox` over a link. Requests take turns; `close` may come from any thread, and cuts off a request."""

    def __init__(self, link: Link, layout: Layout, settings: SandboxSettings) -> None:
        self._link = link
        self._answers = link.socket.makefile("rb")
        self._largest = 2 * READ_BYTES + (settings.output_kb << 10)
        self._turn = threading.RLock()
        self.closed = False
        self._last_words: str | None = None
        workdir, python = self._exchange((_sources(), _plan(layout, settings)), settings.start_timeout)
        self.workdir, self.python = os.fsdecode(workdir), os.fsdecode(python)

    def run(self, command: Sequence[str], timeout: float, env: Mapping[str, str] | None = None) -> Completed:
        status, output, timed_out, truncated = self.request("run", [*command], timeout, dict(env or {}), wait=timeout)
        return Completed(int(status), output.decode(errors="replace"), timed_out == b"1", truncated == b"1")

    def start(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> "SupervisedProcess":
        return SupervisedProcess(self, int(self.request("start", [*command], dict(env or {}))[0]))

    def write(self, files: Mapping[str, bytes]) -> None:
        self.request("write", dict(files))

    def read(self, path: str = ".") -> dict[str, bytes]:
        fields = self.request("read", path)
        return dict(sorted(zip(map(os.fsdecode, fields[::2]), fields[1::2], strict=True)))

    def close(self) -> None:
        self.closed = True
        with contextlib.suppress(OSError):
            # Unlike closing, this reaches the supervisor even if a fork of this process holds the socket too.
            self._link.socket.shutdown(socket.SHUT_WR)
        with self._turn:
            if self._last_words is None:
                self._last_words = ""
                with self._answers, self._link.socket:
                    self._last_words = self._link.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def request(self, name: str, *arguments: Any, wait: float = 0) -> list[bytes]:
        return self._exchange((name, arguments), wait + PATIENCE)

    def _exchange(self, message: Any, timeout: float) -> list[bytes]:
        data = marshal.dumps(message, 2)  # Every Python reads version 2. Nothing is unmarshalled on the host.
        with self._turn:
            if self.closed:
                raise RunError("The sandbox is closed.")
            try:
                self._link.socket.settimeout(timeout)
                self._link.socket.sendall(len(data).to_bytes(8, "big") + data)
                code, *fields = self._receive()
            except BaseException as error:
                was_closed = self.closed
                self.close()
                if not isinstance(error, OSError | EOFError):
                    raise
                cause = "it was closed" if was_closed else self._last_words or str(error)
                raise RunError(f"The sandbox failed: {cause}") from error
        if code != b"0":
            raise OSError(int(code), fields[0].decode())
        return fields

    def _receive(self) -> list[bytes]:
        fields, left = [], self._largest
        for _ in range(int.from_bytes(self._take(8), "big")):
            size = int.from_bytes(self._take(8), "big")
            left -= size + 8
            if left < 0:
                raise EOFError("its answer makes no sense")
            fields.append(self._take(size))
        return fields

    def _take(self, size: int) -> bytes:
        data = self._answers.read(size)
        if len(data) < size:
            raise EOFError("it ended without an answer")
        return data


class SupervisedProcess:
    def __init__(self, sandbox: Supervised, pid: int) -> None:
        self._sandbox, self._pid = sandbox, pid
        self._turn = threading.Lock()
        self._dead = False

    def ask(self, line: str, timeout: float) -> str | None:
        data = line.removesuffix("\n").encode(errors="replace") + b"\n"
        with self._turn:
            answer = [] if self._dead else self._sandbox.request("ask", self._pid, data, timeout, wait=timeout)
            self._dead = not answer
        return answer[0].decode(errors="replace") if answer else None

    def kill(self) -> None:
        with self._turn:
            if not (self._dead or self._sandbox.closed):
                self._sandbox.request("kill", self._pid)
            self._dead = True
