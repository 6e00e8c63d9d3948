import json as jsonlib
import textwrap
from collections.abc import Container, Iterable
from functools import partial
from typing import Annotated, Any

import typer
from rich.text import Text

import grpoctl

from ..core.figures import number
from ..core.images import Image
from ..core.messages import QUOTED, Message
from ..core.mixture import metrics_of
from ..core.places import IMAGES, home_path
from ..display.console import line, out, plain
from .curve import reward_curve
from .options import Json
from .outcome import deliver, deliver_with_progress
from .tables import print_result, print_table

ROLE_STYLES = {"assistant": "bold green", "user": "bold blue"}
COLUMNS = ("reward", "val/reward", "loss", "kl", "distill/kl", "entropy", "groups_with_signal")
FAULTS = ("errors", "unscored", "val/errors", "val/unscored")
MOST_STEPS = 20


def show(
    run: str,
    episodes: Annotated[int, typer.Option(min=0, help="How many transcripts to print.")] = 1,
    step: Annotated[int | None, typer.Option(help="Only this step's. By default a training run's last.")] = None,
    split: Annotated[str | None, typer.Option(metavar="train|val|test", help="Only this split's.")] = None,
    task: Annotated[str | None, typer.Option(metavar="ID", help="Only this task's.")] = None,
    source: Annotated[str | None, typer.Option(metavar="NAME", help="Only this source's, of a mixture.")] = None,
    errors: Annotated[bool, typer.Option("--errors", help="Only episodes that ended in an error.")] = False,
    best: Annotated[bool, typer.Option("--best", help="Those with the highest rewards, from any step.")] = False,
    worst: Annotated[bool, typer.Option("--worst", help="Those with the lowest rewards, from any step.")] = False,
    search: Annotated[str | None, typer.Option(metavar="TEXT", help="Only those that hold this, in any case.")] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Decode the stored tokens, and mark those trained.")] = False,
    follow: Annotated[bool, typer.Option("--follow", help="Watch a live run until it ends.")] = False,
    json: Json = False,
) -> None:
    """Print a run's results, diagnosis and transcripts. With --json, its settings and provenance too."""
    filters: dict[str, Any] = {"step": step, "split": split, "task": task, "source": source, "search": search}
    filters |= {"errors": errors, "best": best, "worst": worst}
    look = partial(grpoctl.show, run, episodes=episodes, tokens=tokens, **filters)
    if follow:
        deliver_with_progress(
            lambda watch: look(follow=True, on_progress=watch), json, partial(_print, wanted=episodes)
        )
    else:
        deliver(look, json, partial(_print, wanted=episodes))


def _print(run: dict[str, Any], wanted: int) -> None:
    line(f"{run['name']}: {run['kind']}, {run['status']}, {run['stored_episodes']} episodes stored", "bold")
    line(f"{run['model']} on {run['env']}")
    if run["parent"]:
        line(f"Lineage: {' > '.join(run['lineage'])}")
    if run["error"]:
        line(run["error"], "red")
    if run["status"] in ("interrupted", "failed"):
        line(f"To go on: grpoctl resume {run['name']}")
    if run["status"] == "paused":
        line(
            f"Its sweep paused it at step {run['result']['steps']}. To finish and test it: grpoctl resume {run['name']}"
        )
    if run["status"] == "missing":
        line("Its folder was removed, with any checkpoints. Its episodes and metrics are still here.", "yellow")
        line(f"To make it again: grpoctl resume {run['name']}\nTo forget the run: grpoctl rm {run['name']}")
    if (metrics := run["metrics"]).keys() & {"loss", "groups_with_signal"}:
        faults = [name for name in FAULTS if any(count for _, count in metrics.get(name, ()))]
        _print_steps({name: dict(metrics[name]) for name in (*COLUMNS, *faults) if name in metrics}, faults)
        _print_sources(metrics, run["settings"].get("mix", {}))
    for row in reward_curve(run["metrics"]):
        line(row)
    print_result(run["result"] or {})
    if run["kind"] != "sweep" and run["mean_reward"] is not None and run["success_rate"] is None:
        line(f"It has no success rate. To define one: grpoctl rescore {run['name']} --success 'NAME>=X'", "dim")
    for finding in run["findings"]:
        line(f"Finding: {finding['name']}", "bold yellow")
        line(f"  {finding['evidence']}\n  {finding['cure']}")
    for push in run["pushes"]:
        place = f"{push['repo']}/{push['folder']}".rstrip("/")
        line(f"Pushed: step {push['step']} to the {push['repo_type']} {place}, commit {push['commit_id']}")
    for episode in run["episodes"]:
        _print_episode(episode)
    if wanted and run["stored_episodes"] and not run["episodes"]:
        line("No episode matches.", "yellow")


def _print_sources(metrics: dict[str, Any], sources: Iterable[str]) -> None:
    """Each source's reward by step."""
    for name, title in {"reward": "Training", "val/reward": "Validation"}.items():
        if series := {source: dict(own[name]) for source in sources if name in (own := metrics_of(metrics, source))}:
            line(f"{title} reward by source", "bold")
            _print_steps(series)


def _print_steps(series: dict[str, dict[int, float]], counts: Container[str] = ()) -> None:
    steps = sorted({step for values in series.values() for step in values})
    shown = steps[:: -1 - len(steps) // MOST_STEPS][::-1]
    rows = [
        [step, *(number(values.get(step), ".0f" if name in counts else ".3g") for name, values in series.items())]
        for step in shown
    ]
    print_table(["step", *series], rows)


def _print_episode(episode: dict[str, Any]) -> None:
    out.rule(plain(f"{episode['split']} task {episode['task_id']}, step {episode['step']}, sample {episode['sample']}"))
    if episode.get("tokens"):
        _print_tokens(episode["tokens"])
    else:
        if "tokens" in episode:
            line("It has no tokens to show, so these are its messages.", "dim")
        _print_messages(episode)
    parts = ", ".join(f"{name} {value:.3g}" for name, value in episode["parts"].items())
    line(
        f"{episode['outcome']}, reward {number(episode['reward']) or 'none'}" + (f" ({parts})" if parts else ""), "bold"
    )
    for name, value in episode["info"].items():
        line(f"{name}: {value if isinstance(value, str) else jsonlib.dumps(value, ensure_ascii=False)}")
    if episode["error"]:
        line(episode["error"], "red")


def _print_messages(episode: dict[str, Any]) -> None:
    for message in episode["messages"]:
        role = "teacher" if episode["teacher"] and message["role"] == "assistant" else message["role"]
        line(
            f"{message['role']} (quoted by the agent)" if message.get(QUOTED) else role,
            ROLE_STYLES.get(message["role"], "bold"),
        )
        parts = Message.of(message).parts
        text = "".join(f"[image {home_path() / IMAGES / part}]" if isinstance(part, Image) else part for part in parts)
        line(textwrap.indent(plain(text).plain, "  "))


def _print_tokens(spans: list[dict[str, Any]]) -> None:
    """Print the tokens, marked by brackets as well as by colour, which a pipe would lose."""
    line("The policy sampled the tokens in ⟦ ⟧, and only those carry loss.", "dim")
    pieces = (plain(f"⟦{span['text']}⟧", "green") if span["trained"] else plain(span["text"]) for span in spans)
    out.print(Text.assemble(*pieces), soft_wrap=True)
