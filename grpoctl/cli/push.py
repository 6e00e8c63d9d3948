from typing import Annotated, Any

import typer
from rich.filesize import decimal

import grpoctl

from ..core.errors import UsageError
from ..display.console import line
from .options import Json
from .outcome import deliver

Repo = Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Push here, not to USER/MODEL-ENV-RUN.")]
Public = Annotated[bool, typer.Option("--public", help="Push to a public repository, not a private one.")]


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
