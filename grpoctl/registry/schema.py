"""The registry's tables and its public views. Migrations are only ever added, never edited."""

import sqlite3
from collections.abc import Iterator

from ..core.errors import UsageError

MIGRATIONS = {
    "001_runs_episodes_metrics_files": """
        CREATE TABLE run_records (
            id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, kind TEXT NOT NULL, status TEXT NOT NULL,
            env TEXT, model TEXT, parent TEXT, parent_step INTEGER, owner TEXT NOT NULL, created_at TEXT NOT NULL,
            settings TEXT NOT NULL, provenance TEXT NOT NULL, result TEXT, error TEXT
        );
        CREATE TABLE task_records (
            run TEXT NOT NULL REFERENCES run_records (name) ON DELETE CASCADE, split TEXT NOT NULL,
            task_id TEXT NOT NULL, data TEXT NOT NULL, seed TEXT NOT NULL, difficulty REAL, scenario TEXT, source TEXT,
            PRIMARY KEY (run, split, task_id)
        );
        CREATE TABLE episode_records (
            id INTEGER PRIMARY KEY, run TEXT NOT NULL REFERENCES run_records (name) ON DELETE CASCADE,
            step INTEGER NOT NULL, split TEXT NOT NULL, task_id TEXT NOT NULL, sample INTEGER NOT NULL,
            group_index INTEGER NOT NULL, graded INTEGER NOT NULL, reward REAL, success INTEGER, outcome TEXT NOT NULL,
            parts TEXT NOT NULL, error TEXT, info TEXT NOT NULL, as_played TEXT NOT NULL, seconds REAL NOT NULL,
            teacher INTEGER NOT NULL, prompt_messages INTEGER NOT NULL, restarts TEXT NOT NULL, messages TEXT NOT NULL,
            turns TEXT NOT NULL, UNIQUE (run, task_id, split, step, sample)
        );
        CREATE INDEX episodes_in_order ON episode_records (run, step, split, group_index, sample);
        CREATE INDEX episodes_by_reward ON episode_records (run, reward) WHERE graded AND NOT teacher;
        CREATE INDEX episodes_in_error ON episode_records (run, step, split, group_index, sample)
            WHERE outcome = 'error';
        CREATE TABLE episode_counts (
            run TEXT PRIMARY KEY REFERENCES run_records (name) ON DELETE CASCADE, episodes INTEGER NOT NULL
        );
        CREATE TRIGGER episode_added AFTER INSERT ON episode_records BEGIN
            INSERT INTO episode_counts VALUES (new.run, 1) ON CONFLICT (run) DO UPDATE SET episodes = episodes + 1;
        END;
        CREATE TRIGGER episode_removed AFTER DELETE ON episode_records BEGIN
            UPDATE episode_counts SET episodes = episodes - 1 WHERE run = old.run;
        END;
        CREATE TABLE verdict_records (question TEXT PRIMARY KEY, verdict TEXT NOT NULL);
        CREATE TABLE metric_records (
            run TEXT NOT NULL REFERENCES run_records (name) ON DELETE CASCADE, step INTEGER NOT NULL,
            name TEXT NOT NULL, value REAL, PRIMARY KEY (run, step, name)
        ) WITHOUT ROWID;
        CREATE TABLE file_records (
            path TEXT PRIMARY KEY, run TEXT NOT NULL REFERENCES run_records (name) ON DELETE CASCADE,
            kind TEXT NOT NULL, step INTEGER, sha256 TEXT NOT NULL, bytes INTEGER NOT NULL
        );
        CREATE TABLE push_records (
            id INTEGER PRIMARY KEY, run TEXT NOT NULL REFERENCES run_records (name), step INTEGER NOT NULL,
            repo TEXT NOT NULL, repo_type TEXT NOT NULL, folder TEXT NOT NULL, commit_id TEXT NOT NULL,
            created_at TEXT NOT NULL
        );
        CREATE VIEW runs AS SELECT name, kind, status, env, model, parent FROM run_records ORDER BY id;
        CREATE VIEW episodes AS
            SELECT run, step, split, task_id, sample, CASE WHEN graded THEN reward END AS reward, outcome, error,
                messages, CASE WHEN graded THEN success END AS success, parts, teacher
            FROM episode_records;
        CREATE VIEW metrics AS SELECT run, step, name, value FROM metric_records
    """,
    "002_advantages": """
        ALTER TABLE episode_records ADD COLUMN advantage REAL;
        ALTER TABLE task_records ADD COLUMN source_name TEXT;
        CREATE INDEX episodes_with_grades
            ON episode_records (run, step, split, group_index, task_id, outcome, graded, reward, success, teacher);
        CREATE INDEX metrics_by_name ON metric_records (run, name, step, value);
        DROP VIEW episodes;
        CREATE VIEW episodes AS
            SELECT run, step, split, task_id, sample, CASE WHEN graded THEN reward END AS reward, outcome, error,
                messages, CASE WHEN graded THEN success END AS success, parts, teacher, advantage,
                (SELECT source_name FROM task_records AS task
                    WHERE (task.run, task.split, task.task_id) = (played.run, played.split, played.task_id)) AS source
            FROM episode_records AS played;
        CREATE VIEW settings AS
            WITH RECURSIVE entries (run, key, value, type) AS (
                SELECT name, part.key, part.value, part.type FROM run_records, json_each(settings) AS part
                WHERE kind != 'sweep'
                UNION ALL
                SELECT run, whole.key || '.' || part.key, part.value, part.type
                FROM entries AS whole, json_each(CASE whole.type WHEN 'object' THEN whole.value END) AS part
            )
            SELECT run, key, value FROM entries WHERE type != 'object'
    """,
}


def pending(db: sqlite3.Connection) -> bool:
    """Whether migrations are due. A registry from a later release is refused."""
    tables = {row[0] for row in db.execute("SELECT name FROM sqlite_master")}
    applied = set()
    if "_sqlite_migrations" in tables:
        applied = {row[0] for row in db.execute("SELECT name FROM _sqlite_migrations WHERE migration_set = 'grpoctl'")}
    if unknown := applied - set(MIGRATIONS):
        raise UsageError(f"This registry was written by a later grpoctl (it has {min(unknown)}). Upgrade grpoctl.")
    return applied != set(MIGRATIONS)


def migrate(db: sqlite3.Connection) -> None:
    """Apply each pending migration in one transaction."""
    # sqlite-utils imports pandas, which takes longer than `runs` may. So it migrates, and queries use sqlite3.
    import sqlite_utils

    migrations = sqlite_utils.Migrations("grpoctl")
    for name, script in MIGRATIONS.items():

        def apply(database: sqlite_utils.Database, script: str = script) -> None:
            for statement in _statements(script):
                database.execute(statement)

        migrations(name=name)(apply)
    migrations.apply(sqlite_utils.Database(db, execute_plugins=False))


def _statements(script: str) -> Iterator[str]:
    """Split a script. A trigger has semicolons of its own, and `executescript` would commit the transaction."""
    statement = ""
    for piece in script.split(";"):
        if sqlite3.complete_statement(statement := f"{statement}{piece};"):
            yield statement
            statement = ""
    yield statement
