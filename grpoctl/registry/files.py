"""A run's files and folders: written whole or not at all, and indexed by relative path and hash."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .home import Home
from .runs import Run


@dataclass(frozen=True)
class Stored:
    path: Path
    run: str
    kind: str
    step: int | None
    sha256: str
    bytes: int

    def intact(self) -> bool:
        return self.path.exists() and digest(self.path) == self.sha256


@contextmanager
def atomic_write(final: Path) -> Iterator[Path]:
    """Yield a temporary path to make a file or folder at. It is then synced, and renamed to `final`."""
    final.parent.mkdir(parents=True, exist_ok=True)
    temporary = final.with_name(f".{final.name}.{os.getpid()}.partial")
    remove(temporary)
    try:
        yield temporary
        for path in [*files_in(temporary), temporary]:
            _sync(path)
        if final.is_dir():
            remove(final)
        move(temporary, final)
    finally:
        remove(temporary)


def move(source: Path, target: Path) -> None:
    source.replace(target)
    _sync(target.parent)


@contextmanager
def storing(home: Home, run: str, kind: str, name: str, step: int | None = None) -> Iterator[Path]:
    """Write `name` in a run's folder atomically, and then index it."""
    final = home.folder(run) / name
    with atomic_write(final) as temporary:
        yield temporary
        row = (final.relative_to(home.path).as_posix(), run, kind, step, digest(temporary), size(temporary))
    with home.transaction() as db:
        db.execute("INSERT OR REPLACE INTO file_records VALUES (?, ?, ?, ?, ?, ?)", row)


def store_drawn(home: Home, run: str, name: str, content: bytes, kind: str = "plot") -> Path:
    """Store a plot or a page. Where the home is read-only, it goes to a new temporary folder."""
    if not home.writable:
        (path := Path(tempfile.mkdtemp(prefix="grpoctl-")) / name).write_bytes(content)
        return path
    with storing(home, run, kind, name) as path:
        path.write_bytes(content)
    return home.folder(run) / name


def store_rows(home: Home, jsonl: bytes) -> Path:
    """Store rows that were given in memory: once, by their hash, for every run that names them."""
    with atomic_write(path := home.rows / f"{hashlib.sha256(jsonl).hexdigest()[:16]}.jsonl") as temporary:
        temporary.write_bytes(jsonl)
    return path


def stored_files(home: Home, run: str, kind: str | None = None) -> list[Stored]:
    """A run's indexed files, in the order of their steps."""
    query = "SELECT * FROM file_records WHERE run = ? AND kind = coalesce(?, kind) ORDER BY step, path"
    return [Stored(**{**row, "path": home.path / row["path"]}) for row in home.db.execute(query, [run, kind])]


def folder_removed(home: Home, run: str) -> bool:
    """Whether a run's folder has gone, or all its checkpoints: storing a plot makes the folder again."""
    checkpoints = stored_files(home, run, "checkpoint")
    return not any(path.exists() for path in [stored.path for stored in checkpoints] or [home.folder(run)])


def shown_status(home: Home, run: Run) -> str:
    """`missing` is never stored, so a run whose folder is put back is as it was."""
    return "missing" if run.status != "running" and folder_removed(home, run.name) else run.status


def delete_stored(home: Home, stored: Stored) -> None:
    """Delete the row and then the file, so that a kill leaves a stray file for `gc`, never a row without its file."""
    with home.transaction() as db:
        db.execute("DELETE FROM file_records WHERE path = ?", [stored.path.relative_to(home.path).as_posix()])
    remove(stored.path)


def files_in(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def size(path: Path) -> int:
    return sum(file.lstat().st_size for file in files_in(path))


def digest(path: Path) -> str:
    """SHA-256 of a file, or of a folder's names and hashes."""
    if path.is_dir():
        listing = "".join(f"{digest(file)}  {file.relative_to(path).as_posix()}\n" for file in files_in(path))
        return hashlib.sha256(listing.encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
