"""Answers the host's requests one at a time, and ends everything when the host hangs up or dies."""

from __future__ import annotations

import marshal
import os
import resource
import select
import signal
import sys
import time

from . import files, prepare, watch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, NoReturn

TICK = 0.05
LINE_BYTES = 16 << 20
CHUNK = 1 << 16
EINVAL = 22


class Child:
    def __init__(self, pid: int, stdin: int, stdout: int) -> None:
        self.pid, self.stdin, self.stdout = pid, stdin, stdout
        self.status: int | None = None
        self.breach = ""
        self.output = bytearray()
        self.ended_output = False
        self.truncated = False

    def pull(self) -> bool:
        """Take what it has printed, and say whether there was any."""
        try:
            data = os.read(self.stdout, CHUNK)
        except BlockingIOError:
            return False
        self.output += data
        self.ended_output = not data
        return bool(data)

    def kill(self) -> None:
        if self.status is None:  # Afterwards its number may be another process's.
            watch.kill(-self.pid)

    def cap(self, size: int) -> None:
        """Drop the middle: the start shows what ran, and the end how it went."""
        if len(self.output) > size:
            del self.output[size // 2 : len(self.output) - size // 2]
            self.truncated = True


class Supervisor:
    """Serves the host. Methods from `setup` to `read` are requests, and return the fields of the answer."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan
        self.workdir = plan["workdir"]
        self.children: dict[int, Child] = {}
        self.watch = watch.Watch(plan["memory"], plan["processes"], plan["disk"], plan["root"])
        self.next_check = 0.0
        self.variables: dict[str, str] = {}
        self.null = os.open(os.devnull, os.O_RDWR)
        self.wakeup, ring = os.pipe()
        os.set_blocking(ring, False)
        signal.set_wakeup_fd(ring, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Process 1 gets from inside only the signals that it handles.

    def setup(self) -> list[bytes]:
        temporary, libraries = self.plan["temporary"], self.plan["libraries"]
        prepare.protect(self.plan["user"])
        os.makedirs(self.workdir, exist_ok=True)
        os.makedirs(temporary, exist_ok=True)
        self.workdir = os.path.realpath(self.workdir)
        python = None if self.plan["task_image"] else prepare.virtual_environment(f"{temporary}/.python", libraries)
        self.variables = prepare.environment(temporary, python, libraries)
        return [os.fsencode(self.workdir), os.fsencode(python or sys.executable)]

    def run(self, command: list[str], timeout: float, env: dict[str, str]) -> list[bytes]:
        child = self._spawn(command, env, keep=False)
        deadline = time.monotonic() + timeout
        while child.status is None and time.monotonic() < deadline:
            self._wait(deadline, [] if child.ended_output else [child.stdout])
            child.pull()
            child.cap(self.plan["output"])
        timed_out = child.status is None
        self._end(child)
        if child.breach:
            child.output += f"\nKilled: the sandbox's {child.breach} limit was passed.\n".encode()
        child.cap(self.plan["output"])
        status = 137 if child.status is None else child.status
        return [b"%d" % status, bytes(child.output), b"%d" % timed_out, b"%d" % child.truncated]

    def start(self, command: list[str], env: dict[str, str]) -> list[bytes]:
        return [b"%d" % self._spawn(command, env, keep=True).pid]

    def ask(self, pid: int, line: bytes, timeout: float) -> list[bytes]:
        child = self.children[pid]
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and len(child.output) < LINE_BYTES and not child.ended_output:
            try:
                line = line[os.write(child.stdin, line[:CHUNK]) :]
            except BlockingIOError:
                pass
            except BrokenPipeError:
                break
            more = child.pull()
            if not line and b"\n" in child.output:
                answer, _, child.output = child.output.partition(b"\n")
                return [bytes(answer)]
            if child.status is not None and not more:
                break
            self._wait(deadline, [child.stdout], [child.stdin] if line else [])
        return self.kill(pid)

    def kill(self, pid: int) -> list[bytes]:
        self._end(self.children[pid])
        return []

    def write(self, contents: dict[str, bytes]) -> list[bytes]:
        files.write(self.workdir, contents)
        return []

    def read(self, path: str) -> list[bytes]:
        return files.read(self.workdir, path)

    def _spawn(self, command: list[str], env: dict[str, str], keep: bool) -> Child:
        stdin, feed = os.pipe()
        drain, stdout = os.pipe()
        pid = os.fork()
        if pid == 0:
            self._become(command, env, [stdin, stdout, self.null] if keep else [self.null, stdout, stdout])
        os.close(stdin)
        os.close(stdout)
        os.set_blocking(feed, False)
        os.set_blocking(drain, False)
        self.children[pid] = Child(pid, feed, drain)
        self.next_check = min(self.next_check, time.monotonic() + TICK)
        return self.children[pid]

    def _become(self, command: list[str], env: dict[str, str], streams: list[int]) -> NoReturn:
        try:
            os.setsid()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored, signal.SIG_DFL)
            for name, value in self.plan["rlimits"].items():
                hard = resource.getrlimit(getattr(resource, name))[1]
                limit = value if hard == resource.RLIM_INFINITY else min(value, hard)
                resource.setrlimit(getattr(resource, name), (limit, limit))
            files.make_folder(self.workdir)
            os.chdir(self.workdir)
            os.execvpe(command[0], command, {**self.variables, **env})
        except (OSError, ValueError) as error:
            os.write(2, f"{command[0]}: {error}\n".encode(errors="replace"))
        finally:
            os._exit(127)

    def _end(self, child: Child) -> None:
        del self.children[child.pid]
        child.kill()
        watch.sweep(set(self.children))
        self._reap()
        while len(child.output) < self.plan["output"] + LINE_BYTES and child.pull():
            pass
        os.close(child.stdin)
        os.close(child.stdout)

    def _wait(self, deadline: float, readable: Sequence[int], writable: Sequence[int] = ()) -> None:
        pause = max(0, min(deadline - time.monotonic(), TICK))
        ready = select.select([0, self.wakeup, *readable], writable, [], pause)[0]
        if 0 in ready:  # The host sends nothing while it waits for an answer, so this is a hang-up.
            raise EOFError
        if self.wakeup in ready:
            os.read(self.wakeup, CHUNK)
        self._tend()

    def _tend(self) -> None:
        self._reap()
        if time.monotonic() < self.next_check:
            return
        breach = self.watch.breach()
        if breach:
            for child in self.children.values():
                child.breach = breach
                child.kill()
            watch.sweep(set())
        self.next_check = time.monotonic() + TICK

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                return
            if pid in self.children:
                self.children[pid].kill()  # Its process group, for systems without /proc to sweep.
                signalled = os.WIFSIGNALED(status)
                self.children[pid].status = 128 + os.WTERMSIG(status) if signalled else os.WEXITSTATUS(status)

    def receive(self) -> Any:
        while self.children and not select.select([0], [], [], TICK)[0]:
            self._tend()
        size = int.from_bytes(sys.stdin.buffer.read(8), "big")
        return marshal.loads(sys.stdin.buffer.read(size))  # EOFError after a hang-up.


def send(fields: list[bytes]) -> None:
    out = sys.stdout.buffer
    out.write(len(fields).to_bytes(8, "big"))
    for field in fields:
        out.write(len(field).to_bytes(8, "big"))
        out.write(field)
    out.flush()


def serve(plan: dict[str, Any]) -> NoReturn:
    """Answer requests until the host hangs up. Every answer starts with an errno, 0 for success."""
    supervisor = Supervisor(plan)
    try:
        send([b"0", *supervisor.setup()])
        while True:
            request, arguments = supervisor.receive()
            try:
                answer = [b"0", *getattr(supervisor, request)(*arguments)]
            except (OSError, ValueError) as error:  # A path can hold a null byte.
                answer = [b"%d" % (getattr(error, "errno", 0) or EINVAL), str(error).encode(errors="replace")]
            send(answer)
    except (EOFError, ConnectionError):
        pass
    finally:
        for child in supervisor.children.values():
            child.kill()
        watch.sweep(set())
        if plan["root"] != "/":
            files.remove(plan["root"])
    os._exit(0)
