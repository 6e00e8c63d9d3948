"""The commands that publish a checkpoint."""

from typing import Annotated, Any

import typer
from rich.filesize import decimal

import grpoctl

from ..core.errors import UsageError
from ..display.console import line
from .options import Json
from .outcome import deliver
from .tables import short_path

Repo = Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Push here, not to USER/MODEL-ENV-RUN.")]
Public = Annotated[bool, typer.Option("--public", help="Push to a public repository, not a private one.")]
GGUF = "A file for llama.cpp, and a Modelfile for Ollama. By default Q8_0; or Q4_K_M, F16, ..."


def export(
    ref: Annotated[str, typer.Argument(help="A run, RUN@STEP, a PEFT folder or a Hub id.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write.")],
    merged: Annotated[bool, typer.Option("--merged", help="A whole model, with the adapter merged in.")] = False,
    gguf: Annotated[str | None, typer.Option(metavar="[QUANT]", help=GGUF)] = None,
    force: Annotated[bool, typer.Option("--force", help="Write into a folder that is not empty.")] = False,
    json: Json = False,
) -> None:
    """Write an adapter that stock PEFT loads, with its card and plots."""
    quantisation = gguf or gguf is not None
    deliver(lambda: grpoctl.export(ref, out, merged=merged, gguf=quantisation, force=force), json, _print_export)


def _print_export(result: dict[str, Any]) -> None:
    line(f"Wrote {short_path(result['out'])}: {', '.join(result['files'])}")
    if gap := result["logprob_gap"]:
        line("Log-prob gap to the trained policy: mean {mean:.2g}, max {max:.2g}, over {tokens} tokens".format(**gap))
    line("Its README.md has the lines that load it.")


def push(
    ref: Annotated[str | None, typer.Argument(help="By default the latest finished training run.")] = None,
    hub: Annotated[bool, typer.Option("--hub", help="To the Hugging Face Hub.")] = False,
    repo: Repo = None,
    space: Annotated[str | None, typer.Option(metavar="OWNER/NAME[/FOLDER]", help="To a folder of a Space.")] = None,
    episodes: Annotated[bool, typer.Option("--episodes", help="Also the run's episodes, as a data set.")] = False,
    public: Public = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite what this run did not push.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be sent.")] = False,
    json: Json = False,
) -> None:
    """Publish a run's checkpoint with its card and plots, privately by default."""

    def work() -> dict[str, Any]:
        if not (hub or repo or space or dry_run):
            raise UsageError("Say where to: grpoctl push --hub. For a folder, use `grpoctl export`.")
        return grpoctl.push(ref, repo=repo, space=space, episodes=episodes, public=public, force=force, dry_run=dry_run)

    deliver(work, json, print_push)


def print_push(result: dict[str, Any]) -> None:
    verb = "Would push" if result["dry_run"] else "Pushed"
    for what, sent in ((f"{result['run']}@{result['checkpoint']}", result), ("its episodes", result["episodes"])):
        if sent:
            place = f"{sent['repo']}/{sent['folder']}".rstrip("/")
            line(f"{verb} {what} to the {'private' if sent['private'] else 'public'} {sent['repo_type']} {place}")
            for name, size in sent["files"].items():
                line(f"{decimal(size):>10}  {name}")
            if sent["url"]:
                line(sent["url"])
