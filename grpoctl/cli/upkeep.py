"""The commands that look after the home and the machine."""

import sys
from collections import Counter
from typing import Annotated, Any

import typer
from rich.filesize import decimal

import grpoctl

from ..core.errors import UsageError
from ..display.console import line, say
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


def rm(
    runs: Annotated[list[str], typer.Argument(metavar="RUN [RUN ...]", help="The runs to remove, all or none.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    json: Json = False,
) -> None:
    """Remove runs with their episodes, metrics and folders. One that is live, or that another builds on, is refused."""

    def work() -> dict[str, Any]:
        if not yes:
            _confirm(grpoctl.rm(*runs, yes=False))
        return grpoctl.rm(*runs)

    deliver(work, json, _print_rm)


def _confirm(plan: dict[str, Any]) -> None:
    for run in plan["runs"]:
        say(_described(run))
    print(
        f"This frees {decimal(plan['bytes'])}, and cannot be undone. Remove? [y/N] ",
        end="",
        file=sys.stderr,
        flush=True,
    )
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("Nothing was removed. Answer y, or pass --yes.")


def _print_rm(result: dict[str, Any]) -> None:
    for run in result["runs"]:
        line(f"Removed {_described(run)}")
    line(f"Freed {decimal(result['bytes'])}.")


def _described(run: dict[str, Any]) -> str:
    pushed = f" What it pushed stays on the Hub: {', '.join(run['pushed_to'])}." if run["pushed_to"] else ""
    counts = f"{run['episodes']} episodes, {run['checkpoints']} checkpoints"
    return f"{run['name']} ({run['kind']}): {counts}, {decimal(run['bytes'])} in {short_path(run['folder'])}.{pushed}"


def rename(old: str, new: str, json: Json = False) -> None:
    """Give a run another name. The runs that build on it follow."""
    deliver(lambda: grpoctl.rename(old, new), json, _print_rename)


def _print_rename(result: dict[str, Any]) -> None:
    followed = f" These runs follow: {', '.join(result['followed'])}." if result["followed"] else ""
    line(f"{result['was']} is now {result['run']}.{followed}")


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
