"""The commands that look after the home and the machine."""

from collections import Counter
from typing import Annotated, Any

import typer
from rich.filesize import decimal

import grpoctl

from ..display.console import line
from .options import Given, Json, sharing
from .outcome import deliver
from .tables import short_path

STYLES = {"ok": "green", "note": "yellow", "problem": "red", "dropped": "red", "skipped": "yellow"}
SELF_TEST = "Instead, try the fast paths, training, recovery and resuming on random weights, within 8 minutes."


def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    cache: Annotated[bool, typer.Option("--cache", help="Also empty the cache, if no run is live.")] = False,
    json: Json = False,
) -> None:
    """Free disk. Each finished run keeps its best and last checkpoints, and any that a run started from."""
    deliver(lambda: grpoctl.gc(cache=cache, dry_run=dry_run), json, _print_gc)


def _print_gc(result: dict[str, Any]) -> None:
    for item in result["removed"]:
        line(f"{decimal(item['bytes']):>10}  {short_path(item['path'])} ({item['why']})")
    if result["live"]:
        line(f"Left alone, as they are live: {', '.join(result['live'])}")
    line(f"{'Would free' if result['dry_run'] else 'Freed'} {decimal(result['bytes'])}.")


@sharing("doctor")
def doctor(
    given: Given, self_test: Annotated[bool, typer.Option("--self-test", help=SELF_TEST)] = False, json: Json = False
) -> None:
    """Audit the machine: device, versions, sandbox, disk, Hub login, and the memory that training would take."""
    show = _print_self_test if self_test else _print_doctor
    if not deliver(lambda: grpoctl.doctor(self_test=self_test, **given), json, show)["passed"]:
        raise typer.Exit(1)


def _print_doctor(result: dict[str, Any]) -> None:
    for check in result["checks"]:
        line(f"{check['status']:8}{check['name']:9}{check['detail']}", STYLES[check["status"]])


def _print_self_test(result: dict[str, Any]) -> None:
    width = max(len(check["name"]) for check in result["checks"]) + 2
    for check in result["checks"]:
        line(f"{check['status']:8}{check['name']:{width}}{check['detail']}", STYLES[check["status"]])
    if result["left_out"]:
        line(f"Left out, as time ran out: {'; '.join(result['left_out'])}.", "yellow")
        line("torch keeps what it has compiled, so a second self-test may get further.")
    counts = Counter(check["status"] for check in result["checks"]) + Counter({"left out": len(result["left_out"])})
    line(f"{', '.join(f'{count} {status}' for status, count in counts.items())}, in {result['seconds']:.0f} s.")
    if not result["passed"]:
        line("For a bug report, with tracebacks: grpoctl doctor --self-test --json > self-test.json")
