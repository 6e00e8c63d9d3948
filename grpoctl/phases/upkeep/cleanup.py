"""`gc`: freeing disk. Episodes, metrics and plots are never touched."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ...core.errors import UsageError
from ...registry.checkpoints import prunable
from ...registry.files import delete_stored, remove, size, stored_files
from ...registry.home import Home, open_home, to_json
from ...registry.images import unused_images
from ...registry.moving import unowned
from ...registry.runs import Run, all_runs, claim

OURS = re.compile(r"(\w+/)?\..+\.partial|checkpoints/step-\d+|states/step-\d+\.safetensors")
ROWS = re.compile(r"\.?[0-9a-f]{16}\.jsonl(\.\d+\.partial)?")


def gc(*, cache: bool = False, dry_run: bool = False) -> dict[str, Any]:
    """Remove half-written files, and finished runs' checkpoints but for the best, the last and any built on."""
    removed: list[dict[str, Any]] = []
    live = []
    with open_home() as home, ExitStack() as held:
        home.require_writable("gc")
        for run in all_runs(home):
            if not home.folder(run.name).exists():  # Its lock would make it again.
                continue
            try:
                held.enter_context(claim(home, run.name))
            except UsageError:
                live.append(run.name)
                continue
            for stored in prunable(home, run, keep=1) if run.status in ("done", "paused") else []:
                removed.append({"path": str(stored.path), "bytes": stored.bytes, "why": f"an old {stored.kind}"})
                if not dry_run:
                    delete_stored(home, stored)
            removed += [_removed(path, "left by a kill", dry_run) for path in _strays(home, run)]
            held.close()
        removed += [_removed(path, "left by a kill", dry_run) for path in unowned(home)]
        if not live:
            removed += [_removed(path, "rows of no run", dry_run) for path in _unused_rows(home)]
            removed += [_removed(path, "an image of no run", dry_run) for path in unused_images(home)]
        if cache and home.cache.exists() and not live:
            removed.append(_removed(home.cache, "made again when needed", dry_run))
    return {"dry_run": dry_run, "bytes": sum(item["bytes"] for item in removed), "removed": removed, "live": live}


def _strays(home: Home, run: Run) -> Iterator[Path]:
    """Unindexed files with names that grpoctl gives. A user's own files in a run's folder stay."""
    indexed = {stored.path for stored in stored_files(home, run.name)}
    folder = home.folder(run.name)
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        if path not in indexed and OURS.fullmatch(path.relative_to(folder).as_posix()):
            yield path


def _unused_rows(home: Home) -> list[Path]:
    """Files of rows that no run names: they were stored for a command that was then refused."""
    named = to_json([run.settings for run in all_runs(home)])
    return [path for path in sorted(home.rows.glob("*")) if ROWS.fullmatch(path.name) and path.name not in named]


def _removed(path: Path, why: str, dry_run: bool) -> dict[str, Any]:
    item = {"path": str(path), "bytes": size(path), "why": why}
    if not dry_run:
        remove(path)
    return item
