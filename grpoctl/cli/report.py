from typing import Annotated, Any

import typer

import grpoctl

from ..display.console import line
from .options import Json
from .outcome import deliver
from .tables import short_path


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN [RUN ...]", help="The first is the baseline.")],
    out: Annotated[str | None, typer.Option(metavar="FILE.html", help="The page. Unset: in the run's folder.")] = None,
    summary_out: Annotated[str | None, typer.Option(metavar="FILE", help="The figures, as .json or .csv.")] = None,
    episodes_out: Annotated[str | None, typer.Option(metavar="FILE", help="Every episode, as .jsonl or .csv.")] = None,
    max_episodes: Annotated[int, typer.Option(metavar="N", help="The most transcripts in the page.")] = 600,
    tokens: Annotated[bool, typer.Option(help="Mark the trained tokens, which loads the tokenizer.")] = True,
    json: Json = False,
) -> None:
    """Write one HTML page about the runs that works offline, or export their figures and episodes."""
    files: dict[str, Any] = {"out": out, "summary_out": summary_out, "episodes_out": episodes_out}
    deliver(lambda: grpoctl.report(*runs, **files, max_episodes=max_episodes, tokens=tokens), json, _print)


def _print(result: dict[str, Any]) -> None:
    for kind, path in result["files"].items():
        line(f"{kind.capitalize()}: {short_path(path)}")
