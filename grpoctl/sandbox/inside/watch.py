"""The limits that hold for a sandbox's processes together, and ending those processes."""

from __future__ import annotations

import os
import time

from .files import walk

PAGE = os.sysconf("SC_PAGE_SIZE")
BLOCK = 4096


def descendants(spared: set[int]) -> dict[int, tuple[int, int]]:
    """The threads and resident bytes of each live process under this one, less the families of `spared`."""
    children: dict[int, list[tuple[int, list[bytes]]]] = {}
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        if name.isdigit():
            try:
                with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                    fields = file.read(4096).rpartition(b")")[2].split()
                children.setdefault(int(fields[1]), []).append((int(name), fields))
            except (OSError, IndexError):
                continue
    found = {}
    pending = [os.getpid()]
    while pending:
        for pid, fields in children.pop(pending.pop(), ()):
            if pid not in spared:
                pending.append(pid)
                threads = int(fields[17])
                if fields[0] != b"Z" or threads > 1:
                    found[pid] = threads, int(fields[21]) * PAGE
    return found


def kill(pid: int) -> None:
    try:
        os.kill(pid, 9)
    except OSError:
        pass


def sweep(spared: set[int]) -> None:
    """Kill all but the families of `spared`. Orphans are adopted by this process, so a daemon is found too."""
    if os.getpid() == 1 and not spared:
        kill(-1)  # Atomic, which a fork bomb needs. For process 1 it reaches only the sandbox's own namespace.
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        strays = descendants(spared)
        if not strays:
            return
        for pid in strays:
            kill(pid)
        time.sleep(0.001)


class Watch:
    """Measures what no rlimit covers: the memory, threads and files of all processes together."""

    def __init__(self, memory: int, processes: int, disk: int, root: str) -> None:
        self.memory, self.processes, self.disk, self.root = memory, processes, disk, root
        self.began = time.time() - 0.02  # File times come from a coarser clock.
        self.written = 0
        self.mark = self._used()

    def breach(self) -> str:
        """The name of a limit that has been passed, if any."""
        family = descendants(set()).values()
        if sum(threads for threads, _ in family) > self.processes:
            return "process"
        if sum(resident for _, resident in family) > self.memory:
            return "memory"
        return "disk" if self._disk_is_over() else ""

    def _disk_is_over(self) -> bool:
        # The file system may be shared, so its growth only tells when our own files are worth adding up.
        used = self._used()
        self.mark = min(self.mark, used)
        if used - self.mark <= max(self.disk - self.written, self.disk // 8):
            return False
        before, self.mark = self.written, used
        new = (status for _, status in walk(self.root) if status.st_ctime >= self.began)
        self.written = sum(max(status.st_blocks * 512, BLOCK) for status in new)
        return self.written > max(self.disk, before)

    def _used(self) -> int:
        status = os.statvfs(self.root)
        return (status.f_blocks - status.f_bfree) * status.f_frsize + (status.f_files - status.f_ffree) * BLOCK
