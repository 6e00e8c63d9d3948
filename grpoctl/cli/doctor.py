from typing import Any

import typer

import grpoctl

from .console import line
from .options import ENVIRONMENT, GENERAL, MODEL, Given, Json, sharing
from .outcome import deliver

FLAGS = ("--env", "--sandbox", "--model", "--trust-remote-code", "--recipe", "--config", "--set")
STYLES = {"ok": "green", "note": "yellow", "problem": "red"}


@sharing(Settings={flag: (ENVIRONMENT | MODEL | GENERAL)[flag] for flag in FLAGS})
def doctor(given: Given, json: Json = False) -> None:
    """Audit the machine: device, versions, sandbox, disk, Hub login, and the memory that training would take."""
    if not deliver(lambda: grpoctl.doctor(**given.arguments()), json, _print)["passed"]:
        raise typer.Exit(1)


def _print(result: dict[str, Any]) -> None:
    for check in result["checks"]:
        line(f"{check['status']:8}{check['name']:9}{check['detail']}", STYLES[check["status"]])
