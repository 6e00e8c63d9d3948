"""A judge's verdicts, kept for all the runs of a home so that none is paid for twice."""

import json
from pathlib import Path
from typing import Any

from ..core.scrubbing import scrubbed
from .home import open_home, to_json


class Verdicts:
    """Verdicts by question. Safe to share between threads: each call has a connection of its own."""

    def __init__(self, home: Path) -> None:
        self._home = home

    def get(self, question: str) -> Any:
        with open_home(path=self._home) as home:
            row = home.db.execute("SELECT verdict FROM verdict_records WHERE question = ?", [question]).fetchone()
        return json.loads(row[0]) if row else None

    def put(self, question: str, verdict: object) -> None:
        with open_home(path=self._home) as home, home.transaction() as db:
            db.execute("INSERT OR IGNORE INTO verdict_records VALUES (?, ?)", [question, to_json(scrubbed(verdict))])
