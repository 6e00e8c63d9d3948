from typing import Any

import grpoctl

from ..display.console import line
from .options import Json
from .outcome import deliver
from .tables import print_table


def sql(query: str, json: Json = False) -> None:
    """Query the registry, read-only. Its views are runs, episodes and metrics."""
    deliver(lambda: grpoctl.sql(query), json, _print)


def _print(rows: list[dict[str, Any]]) -> None:
    if rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    else:
        line("No rows.")
