"""The processes in which reward functions run: starting them, talking to them, and seeing that none is left behind.

Workers are forked from a small launcher, so that one more costs milliseconds. The launcher runs no user's code, which
makes it safe to fork, and always free to kill the workers when the parent is gone, however that died.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any, Self

from ...core.errors import RunError

_BOOT = f"import sys; sys.path[:] = sys.argv[2:]; from {__package__}.server import main; main(int(sys.argv[1]))"
_START = 0
_ENCODER = json.JSONEncoder(default=str)


class Channel:
    """Carries one call at a time. Calls at once have one each, so no answer can be taken for another's."""

    def __init__(self, end: socket.socket) -> None:
        self.socket, self._lines = end, end.makefile("rb")

    @classmethod
    def accept(cls, control: socket.socket) -> Self:
        if (end := _accept(control)[1]) is None:
            raise EOFError
        return cls(end)

    def send(self, message: object) -> None:
        self.socket.sendall(_ENCODER.encode(message).encode() + b"\n")

    def receive(self) -> Any:
        if not (line := self._lines.readline()).endswith(b"\n"):
            raise EOFError
        return json.loads(line)

    def close(self) -> None:
        self._lines.close()
        self.socket.close()


class Launcher:
    """Starts and stops workers, through the process that forks them. Safe to share between threads."""

    def __init__(self) -> None:
        self.closed = False
        self._lock = threading.Lock()
        self._living: set[int] = set()
        self._launch()

    def start(self) -> tuple[int, socket.socket]:
        """A new worker's id, and the socket on which it accepts channels."""
        with self._lock:
            if self.closed:
                raise RunError("The reward functions were closed.")
            if self._process.poll() is not None:
                self._socket.close()
                self._launch()
            try:
                control, pid = _offer(self._socket), self._answer()
            except (OSError, EOFError) as error:
                raise RunError(f"No process could be started for the reward functions: {error!r}") from error
            self._living.add(pid)
            return pid, control

    def stop(self, pid: int) -> int | None:
        """Kill a worker with all that it started, and give its exit status."""
        with self._lock, suppress(OSError, EOFError):
            if pid in self._living:
                self._living.remove(pid)
                _kill(pid)
                self._socket.sendall(_packed(pid))
                return self._answer()
        return None

    def close(self) -> None:
        with self._lock:
            self.closed = True
            while self._living:
                _kill(self._living.pop())
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # A fork of this process may hold the socket too.
            self._socket.close()
            self._process.wait()

    def _launch(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None)  # Whatever `socket.setdefaulttimeout` a script has set.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a function prints must stay out of `--json` output.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Out of Ctrl-C's reach.
            )

    def _answer(self) -> int:
        if not (answer := self._socket.recv(8)):
            raise EOFError
        return int.from_bytes(answer, signed=True)


class Process:
    """The parent's handle on one worker. Several threads may ask at once."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._pid, self._control = launcher.start()
        self._idle: list[Channel] = []
        self._channels: list[Channel] = []
        self._lock = threading.Lock()

    def ask(self, message: object, timeout: float | None) -> Any:
        """Send and await an answer. BrokenPipeError: it was dead already. Else TimeoutError, OSError or EOFError."""
        with self._lock:
            if not self._idle:
                self._control.settimeout(timeout)
                self._channels.append(Channel(_offer(self._control)))
                self._idle.append(self._channels[-1])
            channel = self._idle.pop()
        if channel.socket.gettimeout() != timeout:
            channel.socket.settimeout(timeout)
        channel.send(message)
        answer = channel.receive()
        self._idle.append(channel)
        return answer

    def close(self) -> int | None:
        status = self._launcher.stop(self._pid)
        for channel in self._channels:
            channel.close()
        self._control.close()
        return status


def fork_workers(parent: socket.socket) -> socket.socket:
    """Run the launcher. It returns only in a new worker, with that worker's control socket."""
    parent.setblocking(True)
    workers: set[int] = set()
    with parent, suppress(EOFError, ConnectionError):
        while True:
            pid, control = _accept(parent)
            if control is None:
                status = _reap(pid) if pid in workers else -signal.SIGKILL
                workers.discard(pid)
                parent.sendall(_packed(status))
            elif pid := os.fork():
                control.close()
                workers.add(pid)
                parent.sendall(_packed(pid))
            else:
                os.setsid()  # So that its children die with it.
                return control
    for pid in workers:
        _reap(pid)
    os._exit(0)


def _offer(control: socket.socket) -> socket.socket:
    """One end of a new connection, whose other end goes to the process behind `control`."""
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            socket.send_fds(control, [_packed(_START)], [theirs.fileno()])
        except OSError:
            ours.close()
            raise
    return ours


def _accept(control: socket.socket) -> tuple[int, socket.socket | None]:
    """The next number, and the connection that was offered with it, if any."""
    number, descriptors, _, _ = socket.recv_fds(control, 8, 1)
    if not number:
        raise EOFError
    end = socket.socket(fileno=descriptors[0]) if descriptors else None
    if end:
        end.set_inheritable(False)
        end.setblocking(True)
    return int.from_bytes(number, signed=True), end


def _packed(number: int) -> bytes:
    return number.to_bytes(8, signed=True)


def _kill(pid: int) -> None:
    for kill in (os.kill, os.killpg):  # One that was only just forked has no group yet.
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _reap(pid: int) -> int:
    _kill(pid)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
