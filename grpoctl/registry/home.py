"""Opening a home: its folder and its database."""

import fcntl
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ..core.errors import RunError, UsageError
from . import schema

BUSY_SECONDS = 120


def home_path() -> Path:
    return Path(os.environ.get("GRPOCTL_HOME") or "artifacts").expanduser().resolve()


def home_exists() -> bool:
    return (home_path() / "registry.db").exists()


def to_json(value: object) -> str:
    """Readable JSON that SQLite can hold, even with a lone surrogate in the text."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)
    return text.encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Home:
    """For one thread. Any number of processes may have the same home open."""

    def __init__(self, path: Path, db: sqlite3.Connection) -> None:
        self.path, self.db = path, db
        self.cache, self.rows = path / "cache", path / "rows"

    def folder(self, run: str) -> Path:
        return self.path / "runs" / run

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        # IMMEDIATE waits for other writers. A read that turned into a write would fail at once instead.
        self.db.execute("BEGIN IMMEDIATE")
        with self.db:
            yield self.db


@contextmanager
def open_home(create: bool = False, path: Path | None = None) -> Iterator[Home]:
    path = path or home_path()
    if not (create or (path / "registry.db").exists()):
        raise UsageError(f"There are no runs in {path}. Start one, such as `grpoctl demo`, or set GRPOCTL_HOME.")
    try:
        path.mkdir(parents=True, exist_ok=True)
        db = sqlite3.connect(path / "registry.db", timeout=BUSY_SECONDS, isolation_level=None)
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise UsageError(f"Cannot use {path} as the home: {error.strerror}. Set GRPOCTL_HOME to a folder.") from error
    with closing(db):
        if _pending(db, path):
            with (path / "registry.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                db.execute("PRAGMA journal_mode = WAL")
                schema.migrate(db)
        db.execute("PRAGMA synchronous = NORMAL")  # With WAL, a power cut can cost the last commits but not the file.
        db.execute("PRAGMA foreign_keys = ON")
        db.row_factory = sqlite3.Row
        yield Home(path, db)


def _pending(db: sqlite3.Connection, path: Path) -> bool:
    """Even the first read makes a file, and SQLite calls a failure there only an I/O error."""
    try:
        return schema.pending(db)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_IOERR_SHMSIZE:
            raise
        raise RunError(f"The disk of {path} is full. Free a megabyte, and `grpoctl gc` can free more.") from error
