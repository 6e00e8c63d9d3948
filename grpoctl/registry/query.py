"""A user's own SQL, which can only read."""

import sqlite3
from typing import Any

from ..core.errors import UsageError
from .home import Home, is_damage
from .runs import mark_interrupted

READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
PRAGMAS = {"integrity_check", "quick_check", "table_info", "table_list", "foreign_key_check"}


def query(home: Home, sql: str) -> list[dict[str, Any]]:
    """Run a query, and give its rows as dicts. A repeated column name gets a suffix, so that no value is lost."""
    mark_interrupted(home)
    home.db.execute("SELECT 1 FROM json_each('[]'), json_tree('[]')")  # Their first use looks like a write.
    home.db.set_authorizer(_authorise)
    home.db.text_factory = _text
    try:
        cursor = home.db.execute(sql)
        rows = cursor.fetchall()
    except sqlite3.Error as error:
        if is_damage(error):
            raise
        views = "The views are runs, episodes, metrics and settings"
        cure = "sql can only read" if "authoriz" in str(error) else views
        raise UsageError(f"The query failed: {error}. {cure}.") from error
    finally:
        home.db.set_authorizer(None)
        home.db.text_factory = str
    given = [column[0] for column in cursor.description or ()]
    names = [f"{name}:{given[:i].count(name)}" if name in given[:i] else name for i, name in enumerate(given)]
    return [dict(zip(names, row, strict=True)) for row in rows]


def _text(value: bytes) -> str:
    """Decode text, also the three bytes, invalid in UTF-8, that `json_extract` makes of a lone surrogate."""
    try:
        return value.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return value.decode(errors="backslashreplace")


def _authorise(action: int, subject: str | None, *_: str | None) -> int:
    allowed = action in READING or (action == sqlite3.SQLITE_PRAGMA and subject in PRAGMAS)
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY
