"""Runs, and the lock by which a live one is told from a killed one."""

import fcntl
import itertools
import json
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from ..core.errors import UsageError, unknown
from ..core.mixture import keys_of
from ..core.scrubbing import scrubbed_error
from ..core.secret_settings import restored
from .home import Home, refresh_runs, to_json
from .legacy import HASH_TABLES, with_stable_keys, with_unscored
from .secrets import from_store, held, to_store

JSON_COLUMNS = ("settings", "provenance", "result")
ROWS_MARK = '"<home>/rows/'
TRAINING_KINDS = ("train", "sft", "dpo")


@dataclass(frozen=True)
class Run:
    """A stored run. It builds on the run `parent`, and started from its checkpoint `parent_step` if that is set."""

    id: int
    name: str
    kind: str
    status: str
    env: str | None
    model: str | None
    parent: str | None
    parent_step: int | None
    owner: str
    created_at: str
    settings: dict[str, Any]
    provenance: dict[str, Any]
    result: dict[str, Any] | None
    error: str | None

    @property
    def given_settings(self) -> dict[str, Any]:
        """The settings with the secrets that this process holds: to resume or build on the run, never to show."""
        return restored(self.settings, held(self.owner))

    @property
    def played_as(self) -> str:
        """The kind of run that played its episodes, which for a `rescore` is another."""
        return str(self.provenance.get("played_as", self.kind))

    @property
    def distilled_from(self) -> str | None:
        """What `--distill-from` named, unless a server holds it. A checkpoint is RUN@STEP."""
        distill = self.settings.get("distill", {})
        return None if distill.get("server") else distill.get("source")

    @property
    def hashes(self) -> dict[str, str]:
        """The hashes of all the inputs behind its episodes. A resume checks only those that the run reads itself."""
        return {**self.provenance.get("played_with", {}), **self.provenance["hashes"]}

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each source of a mixture. Empty for a plain run."""
        return {name: source["weight"] for name, source in self.settings.get("mix", {}).items()}

    def for_source(self, name: str | None) -> "Run":
        """The run with the settings and provenance of one source, as a plain run has them. Never store it."""
        if name is None:
            return self
        own = {section: values for section, values in self.settings["mix"][name].items() if section != "weight"}
        tables = {table: keys_of(self.provenance[table], name) for table in HASH_TABLES if table in self.provenance}
        settings: dict[str, Any] = self.settings | own | {"mix": {}}
        provenance = keys_of(self.provenance, name) | tables
        return replace(self, env=own["env"]["name"], settings=settings, provenance=provenance)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def all_runs(home: Home) -> list[Run]:
    """Every run, oldest first."""
    mark_interrupted(home)
    return [_run(home, row) for row in home.db.execute("SELECT * FROM run_records ORDER BY id")]


def latest_trained(home: Home) -> Run | None:
    """The latest training run that has finished."""
    return next((run for run in reversed(all_runs(home)) if run.kind in TRAINING_KINDS and run.status == "done"), None)


def find_run(home: Home, name: str) -> Run | None:
    mark_interrupted(home)
    row = home.db.execute("SELECT * FROM run_records WHERE name = ?", [name]).fetchone()
    return _run(home, row) if row else None


def get_run(home: Home, name: str) -> Run:
    if run := find_run(home, name):
        return run
    raise unknown("run", name, [run.name for run in all_runs(home)])


def lineage(home: Home, run: Run) -> list[Run]:
    """The run and those that it builds on, oldest first."""
    return [*lineage(home, get_run(home, run.parent)), run] if run.parent else [run]


def taken_names(home: Home) -> set[str]:
    """In lower case, as some disks see them."""
    return {row[0].lower() for row in home.db.execute("SELECT name FROM run_records")}


def check_name(home: Home, name: str) -> None:
    """Refuse a name that no new run can have."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise UsageError(f"{name!r} cannot name a run. Use up to 64 letters, digits, dots, dashes and underscores.")
    if name.lower() in taken_names(home):
        raise UsageError(f"There is a run named {name}. Choose another --name, or: grpoctl resume {name}")
    if _occupied(home, name):
        raise UsageError(f"{home.folder(name)} holds files of no run. Move them, or choose another name.")


@contextmanager
def create_run(home: Home, name: str | None, **columns: Any) -> Iterator[Run]:
    """Add a run, and hold its lock."""
    with ExitStack() as locks:
        with home.transaction() as db:
            if name is not None:
                check_name(home, name)
            taken = taken_names(home)
            numbered = (f"run{n}" for n in itertools.count(len(taken) + 1))
            name = name or next(name for name in numbered if name not in taken and not _occupied(home, name))
            locks.enter_context(claim(home, name))
            row = {"name": name, "status": "running", "owner": uuid.uuid4().hex, "created_at": now()}
            row |= _encoded(home, columns, row["owner"], {})
            db.execute(
                f"INSERT INTO run_records ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()]
            )
        yield get_run(home, name)


def update_run(home: Home, name: str, **columns: Any) -> Run:
    with home.transaction():
        set_columns(home, name, **columns)
    return get_run(home, name)


def set_columns(home: Home, name: str, **columns: Any) -> None:
    """Change a run within the caller's transaction."""
    owner, stored = home.db.execute("SELECT owner, settings FROM run_records WHERE name = ?", [name]).fetchone()
    row = _encoded(home, columns, owner, json.loads(stored))
    home.db.execute(
        f"UPDATE run_records SET {', '.join(f'{key} = ?' for key in row)} WHERE name = ?", [*row.values(), name]
    )


def discard_if_empty(home: Home, name: str) -> bool:
    """Forget a run that stored nothing, so that a mistyped command leaves no trace."""
    with home.transaction() as db:
        deleted = db.execute(
            """DELETE FROM run_records WHERE name = :name
                AND NOT EXISTS (SELECT 1 FROM episode_records WHERE run = :name)
                AND NOT EXISTS (SELECT 1 FROM metric_records WHERE run = :name)""",
            {"name": name},
        ).rowcount
        if deleted:
            shutil.rmtree(home.folder(name), ignore_errors=True)
    return bool(deleted)


@contextmanager
def claim(home: Home, name: str) -> Iterator[None]:
    """Hold a run's lock, so that no other process works on it. The system drops the lock however the process ends."""
    home.folder(name).mkdir(parents=True, exist_ok=True)
    with (home.folder(name) / ".lock").open("a") as lock:
        for _ in range(10):  # A reader holds it for a moment, to see whether the run is live.
            if _try_lock(lock, fcntl.LOCK_EX):
                break
            time.sleep(0.05)
        else:
            raise UsageError(f"{name} is running in another process. Wait for it, or stop it first.")
        yield


def mark_interrupted(home: Home) -> None:
    if not home.writable:
        refresh_runs(home.db)
    for (name,) in home.db.execute("SELECT name FROM run_records WHERE status = 'running'").fetchall():
        lock = home.folder(name) / ".lock"
        with lock.open() if lock.exists() else nullcontext() as file:
            if file is None or _try_lock(file, fcntl.LOCK_SH):
                home.db.execute(
                    "UPDATE run_records SET status = 'interrupted' WHERE name = ? AND status = 'running'", [name]
                )


def _occupied(home: Home, name: str) -> bool:
    folder = home.folder(name)
    return folder.is_file() or any(path.name != ".lock" for path in folder.glob("*"))


def _try_lock(file: Any, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _encoded(home: Home, columns: Mapping[str, Any], owner: str, stored: dict[str, Any]) -> dict[str, Any]:
    """Columns as they are stored, without secrets. Provenance and results hold only hashes, names and figures."""
    columns = _scrubbed_texts(columns)
    if "settings" in columns:
        columns["settings"] = to_store(owner, columns["settings"], stored)
    row = {key: to_json(value) if key in JSON_COLUMNS else value for key, value in columns.items()}
    if row.get("error"):  # It may quote a reply with a lone surrogate.
        row["error"] = row["error"].encode(errors="backslashreplace").decode()
    return row | ({"settings": row["settings"].replace(_rows_folder(home), ROWS_MARK)} if "settings" in row else {})


def _run(home: Home, row: Any) -> Run:
    columns = {**row, "settings": row["settings"].replace(ROWS_MARK, _rows_folder(home))}
    columns |= {key: json.loads(columns[key] or "null") for key in JSON_COLUMNS}
    columns["settings"] = from_store(row["owner"], columns["settings"])  # First, as that makes its secrets known.
    columns |= {"provenance": with_stable_keys(columns["provenance"]), "result": with_unscored(columns["result"])}
    return Run(**_scrubbed_texts(columns))


def _scrubbed_texts(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Scrub the error, and a URL that was given for a name."""
    keys = ["error", *(key for key in ("env", "model") if "://" in (columns.get(key) or ""))]
    return {**columns, **{key: scrubbed_error(columns[key]) for key in keys if columns.get(key)}}


def _rows_folder(home: Home) -> str:
    """How the JSON of a path in that folder begins. It is stored as `ROWS_MARK`, so that a home can be moved."""
    return to_json(f"{home.rows}/").removesuffix('"')
