from typing import Any

import grpoctl

from ..core.figures import number
from ..display.console import line
from .options import Json
from .outcome import deliver
from .tables import left_out, print_table


def runs(json: Json = False) -> None:
    """List the runs, each with the one that it builds on."""
    deliver(grpoctl.runs, json, _print)


def _print(rows: list[dict[str, Any]]) -> None:
    if not rows:
        line("There are no runs yet. Try: grpoctl demo")
        return
    print_table(["name", "kind", "status", "env", "model", "from", "reward", "success"], map(_cells, rows))


def _cells(run: dict[str, Any]) -> list[object]:
    env, model = ((run[key] or "").rpartition("/")[2] for key in ("env", "model"))
    parent = f"{run['parent']}@{run['parent_step']}" if run["parent_step"] else run["parent"]
    reward = number(run["mean_reward"]) + (f" ({left_out(run)})" if left_out(run) else "")
    of_all = left_out(run) and number(run["success_rate_all"], ".0%")
    success = f"{of_all} of all" if of_all else number(run["success_rate"], ".0%")
    return [run["name"], run["kind"], run["status"], env, model, parent, reward, success]
