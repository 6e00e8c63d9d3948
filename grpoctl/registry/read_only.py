"""Reading a registry that cannot be written: an archive, a mounted snapshot, or another user's."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from . import schema


@contextmanager
def connected(file: Path) -> Iterator[sqlite3.Connection]:
    """What opening a home would change in it, migrations and the status of killed runs, is changed in private."""
    with ExitStack() as held:
        db = held.enter_context(closing(_connect(file)))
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
    """Bring the private copy of the runs up to date with those who can write."""
    db.execute("DELETE FROM temp.run_records")
    db.execute("INSERT INTO temp.run_records SELECT * FROM main.run_records")


def _connect(file: Path) -> sqlite3.Connection:
    """SQLite reads through a write-ahead log and its shared index, and here it can create neither."""
    log, index = (file.with_name(f"{file.name}-{suffix}").exists() for suffix in ("wal", "shm"))
    options = "immutable=1" if not log else "mode=ro" if index else "mode=ro&vfs=unix-none"
    db = sqlite3.connect(f"{file.absolute().as_uri()}?{options}", uri=True, isolation_level=None)
    if log and not index:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")  # The index is then kept in memory, and this VFS locks nothing.
    return db
