"""Renaming and deleting runs. A run is rows and a folder, which cannot change in one step.

So its folder is first set aside under the run's owner, and the commit then decides where it belongs. After a kill,
the next process that opens the home puts it there.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .files import move
from .home import Home
from .runs import Run, claim


@contextmanager
def moving(home: Home) -> Iterator[None]:
    """The transaction in which to `rename_run` or `delete_run`. Their folders follow when it ends, however it does."""
    home.db.execute("PRAGMA synchronous = FULL")  # Else a power cut could undo the commit, and not what follows it.
    try:
        with home.transaction() as db:
            db.execute("PRAGMA defer_foreign_keys = ON")
            yield
    finally:
        home.settle_folders()


def hold_still(home: Home, run: Run, locks: ExitStack) -> None:
    """Take the lock of a run that is to change, which refuses a live one. Without a folder, a run has no lock."""
    if home.folder(run.name).exists():
        locks.enter_context(claim(home, run.name))


def rename_run(home: Home, run: Run, new: str) -> None:
    _set_aside(home, run)
    for table in _tables_by_run(home):
        home.db.execute(f"UPDATE {table} SET run = ? WHERE run = ?", [new, run.name])
    paths = "UPDATE file_records SET path = 'runs/' || ?1 || substr(path, length('runs/' || ?2) + 1) WHERE run = ?1"
    home.db.execute(paths, [new, run.name])
    home.db.execute("UPDATE run_records SET name = ? WHERE name = ?", [new, run.name])


def delete_run(home: Home, run: Run) -> None:
    """Delete its rows. Once that is committed, its folder is one of `unowned`."""
    _set_aside(home, run)
    for table in _tables_by_run(home):
        home.db.execute(f"DELETE FROM {table} WHERE run = ?", [run.name])
    home.db.execute("DELETE FROM run_records WHERE name = ?", [run.name])


def unowned(home: Home) -> list[Path]:
    """The folders of deleted runs."""
    aside = sorted(home.aside.glob("*"))
    owners = {row[0] for row in home.db.execute("SELECT owner FROM run_records")}
    return [folder for folder in aside if folder.name not in owners]


def _set_aside(home: Home, run: Run) -> None:
    if (folder := home.folder(run.name)).exists():
        home.aside.mkdir(exist_ok=True)
        move(folder, home.aside / run.owner)


def _tables_by_run(home: Home) -> list[str]:
    query = """SELECT name FROM sqlite_master WHERE type = 'table'
        AND EXISTS (SELECT 1 FROM pragma_foreign_key_list(name) WHERE "table" = 'run_records')"""
    return [row[0] for row in home.db.execute(query)]
