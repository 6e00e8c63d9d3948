import json as jsonlib
import textwrap
from typing import Annotated, Any

import typer

import grpoctl

from .console import line, out, plain
from .options import Json
from .outcome import deliver
from .tables import number, print_result, print_table

ROLE_STYLES = {"assistant": "bold green", "user": "bold blue"}
COLUMNS = ("reward", "val/reward", "loss", "kl", "entropy", "groups_with_signal")
MOST_STEPS = 20


def show(
    run: str,
    episodes: Annotated[int, typer.Option(min=0, help="How many transcripts to print.")] = 1,
    step: Annotated[int | None, typer.Option(help="Only this step's. By default a training run's last.")] = None,
    split: Annotated[str | None, typer.Option(metavar="train|val|test", help="Only this split's.")] = None,
    task: Annotated[str | None, typer.Option(metavar="ID", help="Only this task's.")] = None,
    errors: Annotated[bool, typer.Option("--errors", help="Only episodes that ended in an error.")] = False,
    json: Json = False,
) -> None:
    """Print a run's results and transcripts. With --json, its settings and provenance too."""
    deliver(
        lambda: grpoctl.show(run, episodes=episodes, step=step, split=split, task=task, errors=errors), json, _print
    )


def _print(run: dict[str, Any]) -> None:
    line(f"{run['name']}: {run['kind']}, {run['status']}, {run['stored_episodes']} episodes stored", "bold")
    line(f"{run['model']} on {run['env']}")
    if run["parent"]:
        line(f"Lineage: {' > '.join(run['lineage'])}")
    if run["error"]:
        line(run["error"], "red")
    if run["status"] in ("interrupted", "failed"):
        line(f"To go on: grpoctl resume {run['name']}")
    _print_steps({name: dict(run["metrics"][name]) for name in COLUMNS if name in run["metrics"]})
    print_result(run["result"] or {})
    for push in run["pushes"]:
        place = f"{push['repo']}/{push['folder']}".rstrip("/")
        line(f"Pushed: step {push['step']} to the {push['repo_type']} {place}, commit {push['commit_id']}")
    for episode in run["episodes"]:
        _print_episode(episode)


def _print_steps(series: dict[str, dict[int, float]]) -> None:
    if "loss" not in series:
        return
    steps = sorted({step for values in series.values() for step in values})
    shown = steps[:: -1 - len(steps) // MOST_STEPS][::-1]
    rows = [[step, *(number(values.get(step), ".3g") for values in series.values())] for step in shown]
    print_table(["step", *series], rows)


def _print_episode(episode: dict[str, Any]) -> None:
    out.rule(plain(f"{episode['split']} task {episode['task_id']}, step {episode['step']}, sample {episode['sample']}"))
    for message in episode["messages"]:
        role = "teacher" if episode["teacher"] and message["role"] == "assistant" else message["role"]
        line(role, ROLE_STYLES.get(message["role"], "bold"))
        line(textwrap.indent(message["content"], "  "))
    parts = ", ".join(f"{name} {value:.3g}" for name, value in episode["parts"].items())
    line(
        f"{episode['outcome']}, reward {number(episode['reward']) or 'none'}" + (f" ({parts})" if parts else ""), "bold"
    )
    for name, value in episode["info"].items():
        line(f"{name}: {value if isinstance(value, str) else jsonlib.dumps(value, ensure_ascii=False)}")
    if episode["error"]:
        line(episode["error"], "red")
