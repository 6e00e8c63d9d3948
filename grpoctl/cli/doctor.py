from typing import Any

import typer

import grpoctl

from ..display.console import line
from .options import Given, Json, sharing
from .outcome import deliver

STYLES = {"ok": "green", "note": "yellow", "problem": "red"}


@sharing("doctor")
def doctor(given: Given, json: Json = False) -> None:
    """Audit the machine: device, versions, sandbox, disk, Hub login, and the memory that training would take."""
    if not deliver(lambda: grpoctl.doctor(**given), json, _print)["passed"]:
        raise typer.Exit(1)


def _print(result: dict[str, Any]) -> None:
    for check in result["checks"]:
        line(f"{check['status']:8}{check['name']:9}{check['detail']}", STYLES[check["status"]])
