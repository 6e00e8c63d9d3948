"""Reading and writing in folders that hostile code has arranged."""

from __future__ import annotations

import os
import stat

READ_BYTES = 64 << 20
READ_FILES = 50_000


def walk(top: str) -> list[tuple[str, os.stat_result]]:
    """`top` and all under it on the same file system, parents first. Links are listed and not followed."""
    found = []
    pending = [top]
    while pending:
        path = pending.pop()
        try:
            status = os.lstat(path)
            found.append((path, status))
            if stat.S_ISDIR(status.st_mode) and status.st_dev == found[0][1].st_dev:
                unlock(path, status)
                pending += [os.path.join(path, name) for name in os.listdir(path)]
        except OSError:
            continue
    return found


def unlock(folder: str, status: os.stat_result) -> None:
    if not os.access(folder, os.R_OK | os.X_OK):
        os.chmod(folder, status.st_mode | 0o700)


def remove(top: str) -> None:
    found = walk(top)
    for path, status in found:
        if stat.S_ISDIR(status.st_mode):
            os.chmod(path, 0o700)
    for path, status in reversed(found):
        (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path)


def read(workdir: str, path: str) -> list[bytes]:
    """Names and contents, alternating. The smallest files come first, so that a huge one crowds out no other."""
    top = os.path.normpath(os.path.join(workdir, path))
    if os.path.realpath(os.path.dirname(top)) != os.path.dirname(top):
        return []
    regular = sorted((status.st_size, name) for name, status in walk(top) if stat.S_ISREG(status.st_mode))
    fields = []
    left = READ_BYTES
    for size, name in regular[:READ_FILES]:
        left -= size
        if left < 0:
            break
        try:
            with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                content = file.read(size) or b""
        except OSError:
            continue
        fields += [os.fsencode(name if os.path.isabs(path) else os.path.relpath(name, workdir)), content]
    return fields


def write(workdir: str, files: dict[str, bytes]) -> None:
    """Write files, replacing whatever stands in their way. A regular file keeps its mode."""
    for name, content in files.items():
        path = os.path.normpath(os.path.join(workdir, name))
        make_folder(os.path.dirname(path))
        mode = 0o644
        if os.path.lexists(path):
            old = os.lstat(path).st_mode
            mode = stat.S_IMODE(old) | 0o600 if stat.S_ISREG(old) else mode
            remove(path)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)


def make_folder(path: str) -> None:
    if path == "/":
        return
    make_folder(os.path.dirname(path))
    if os.path.islink(path) or not os.path.isdir(path):
        remove(path)
        os.mkdir(path)
    elif os.stat(path).st_mode & 0o700 != 0o700 and os.stat(path).st_uid == os.geteuid():
        try:
            os.chmod(path, 0o755)
        except OSError:
            pass
