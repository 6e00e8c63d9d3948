"""Opening a home: its folder and its database, which may be read-only, as an archive or another user's is."""

import errno
import fcntl
import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from ..core.errors import RunError, UsageError
from ..core.places import home_path
from . import schema

BUSY_SECONDS = 120


def home_exists() -> bool:
    return (home_path() / "registry.db").exists()


def to_json(value: object) -> str:
    """Readable JSON that SQLite can hold, even with a lone surrogate in the text."""
    return _ENCODER.encode(value).encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain)


class Home:
    """An open home, for one thread. Any number of processes may have the same home open."""

    def __init__(self, path: Path, db: sqlite3.Connection, writable: bool = True) -> None:
        self.path, self.db, self.writable = path, db, writable
        self.cache, self.rows, self.aside = path / "cache", path / "rows", path / "runs" / ".moving"

    def folder(self, run: str) -> Path:
        return self.path / "runs" / run

    def require_writable(self, what: str = "this command") -> None:
        if not self.writable:
            raise UsageError(
                f"The home {self.path} is read-only, and {what} must write to it. "
                "Set GRPOCTL_HOME to a copy of it that you can write to, or to a new folder."
            )

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        self.require_writable()
        # IMMEDIATE waits for other writers. A read that turned into a write would fail at once instead.
        self.db.execute("BEGIN IMMEDIATE")
        with self.db:
            yield self.db

    def settle_folders(self) -> None:
        """Give runs back the folders that `rename` or `rm` set aside, under the names that the runs now have."""
        if self.writable and self._set_aside():
            with self.transaction():  # A command that is still at work holds this lock, and may yet delete the run.
                for aside, folder in self._set_aside():
                    if all(path.name == ".lock" for path in folder.glob("*")):  # Taking a run's lock makes its folder.
                        shutil.rmtree(folder, ignore_errors=True)
                        aside.rename(folder)

    def _set_aside(self) -> list[tuple[Path, Path]]:
        query = "SELECT name FROM run_records WHERE owner = ?"
        return [
            (path, self.folder(name))
            for path in self.aside.glob("*")
            for (name,) in self.db.execute(query, [path.name])
        ]


@contextmanager
def open_home(create: bool = False, path: Path | None = None) -> Iterator[Home]:
    """Open a home, which may be read-only. What will write calls `require_writable` before it begins its work."""
    path = path or home_path()
    file = _registry(path, create)
    writable = os.access(path, os.W_OK) and (not file.exists() or os.access(file, os.W_OK))
    try:
        with _connected(file) if writable else _connected_read_only(file) as db:
            db.row_factory = sqlite3.Row
            home = Home(path, db, writable)
            home.settle_folders()
            yield home
    except sqlite3.DatabaseError as error:
        if is_damage(error):
            raise _damaged(file, str(error)) from error
        raise


def is_damage(error: sqlite3.Error) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The low byte is the primary code.
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _damaged(file: Path, cause: str) -> RunError:
    return RunError(
        f"The registry {file} is damaged: {cause}.\nPut back a copy, or move {file.name}* out of that folder to begin "
        "a new one. The checkpoints in runs/ still load with --adapter FOLDER. To salvage runs, see docs/runs.md."
    )


def _registry(path: Path, create: bool) -> Path:
    """Where the home's database is, or will be."""
    file = path / "registry.db"
    try:
        if not file.exists():
            if not create:
                raise UsageError(
                    f"There are no runs in {path}. Start one, such as `grpoctl demo`, or set GRPOCTL_HOME."
                )
            path.mkdir(parents=True, exist_ok=True)
        elif not file.stat().st_size and any(path.glob("runs/*")):
            raise _damaged(file, "it is empty")  # SQLite would take it for a new one.
        # Not by opening it: closing any descriptor of the file would drop this process's locks on it.
        if not (os.access(file, os.R_OK) if file.exists() else os.access(path, os.W_OK)):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise UsageError(
            f"Cannot use {path} as the home: {error.strerror}. Set GRPOCTL_HOME to a folder of your own."
        ) from error
    return file


@contextmanager
def _connected(file: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(file, timeout=BUSY_SECONDS, isolation_level=None)) as db:
        if _pending(db, file.parent):
            with file.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                db.execute("PRAGMA journal_mode = WAL")
                schema.migrate(db)
        db.execute("PRAGMA synchronous = NORMAL")  # With WAL, a power cut can cost the last commits but not the file.
        db.execute("PRAGMA foreign_keys = ON")
        yield db


def _pending(db: sqlite3.Connection, path: Path) -> bool:
    """Whether migrations are due. This first read makes a file, and SQLite calls a full disk only an I/O error."""
    try:
        return schema.pending(db)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_IOERR_SHMSIZE:
            raise
        raise RunError(f"The disk of {path} is full. Free a megabyte, and `grpoctl gc` can free more.") from error


@contextmanager
def _connected_read_only(file: Path) -> Iterator[sqlite3.Connection]:
    """Connect to a registry that cannot be written. Migrations and the status of killed runs go to a private copy."""
    with ExitStack() as held:
        db = held.enter_context(closing(_connect_read_only(file)))
        if schema.pending(db):
            copy = held.enter_context(closing(sqlite3.connect("", isolation_level=None)))  # "" is a temporary file.
            db.backup(copy)
            schema.migrate(db := copy)
        # A temporary table or view hides the stored one of its name, but only from other temporary ones and queries.
        (view,) = db.execute("SELECT sql FROM sqlite_master WHERE name = 'runs'").fetchone()
        db.execute("CREATE TEMP TABLE run_records AS SELECT * FROM main.run_records")
        db.execute(view.replace("CREATE", "CREATE TEMP", 1))
        yield db


def refresh_runs(db: sqlite3.Connection) -> None:
    """Bring a read-only home's private copy of the runs up to date."""
    db.execute("DELETE FROM temp.run_records")
    db.execute("INSERT INTO temp.run_records SELECT * FROM main.run_records")


def _connect_read_only(file: Path) -> sqlite3.Connection:
    """Connect without creating the write-ahead log or its shared index, through which SQLite usually reads."""
    log, index = (file.with_name(f"{file.name}-{suffix}").exists() for suffix in ("wal", "shm"))
    options = "immutable=1" if not log else "mode=ro" if index else "mode=ro&vfs=unix-none"
    db = sqlite3.connect(f"{file.absolute().as_uri()}?{options}", uri=True, isolation_level=None)
    if log and not index:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")  # The index is then kept in memory, and this VFS locks nothing.
    return db
