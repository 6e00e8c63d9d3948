"""`export`: a checkpoint with its card, in a folder that needs neither the home nor grpoctl."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.errors import UsageError
from ...core.progress import log
from ...registry.episodes import EpisodeStore
from ...registry.home import Home, open_home
from ...reporting.card import Place
from .bundle import Files, Weights, find_weights, outdated, weight_files
from .gguf.llama_cpp import USUAL, find_llama_cpp

GAP_EPISODES = 16


def export(
    ref: str, out: str | Path, *, merged: bool = False, gguf: bool | str = False, force: bool = False
) -> dict[str, Any]:
    """Write a checkpoint and its card to `out`. `force` allows a folder that is not empty, whose other files stay.

    `merged` writes a whole model, and measures how far its log-probs are from the adapter's. `gguf` does the same for
    llama.cpp and Ollama. It may name a quantisation, such as "Q4_K_M", and True is "Q8_0".
    """
    folder = Path(out).expanduser().resolve()
    with open_home(create=Path(ref).is_dir() or "/" in ref) as home:
        weights = find_weights(home, ref)
        _check_folder(folder, force, home.path / "runs", weights.folder, Path(weights.model.name or ""))
        if tools := find_llama_cpp() if gguf else None:
            quantisation = tools.quantisation(gguf if isinstance(gguf, str) else USUAL)
        folder.parent.mkdir(parents=True, exist_ok=True)
        # On the same disk, so that nothing reaches the folder until all is written.
        with tempfile.TemporaryDirectory(
            prefix=".export-", dir=folder if folder.exists() else folder.parent
        ) as scratch:
            if tools:
                from .gguf.writing import write_gguf  # It brings in torch.

                weights = write_gguf(tools, quantisation, weights, _played(home, weights), Path(scratch))
            elif merged and weights.source.adapter_config:
                weights = _merged(home, weights, Path(scratch))
            elif merged:
                log.info(f"{weights.source.exact} trained all weights, so there is nothing to merge.")
            files = weight_files(home, weights, Place())
            _write(files, Path(scratch), folder)
    return {
        "run": weights.source.run and weights.source.run.name,
        "checkpoint": weights.source.step,
        "out": str(folder),
        "files": sorted(files),
        "logprob_gap": weights.gap,
        "gguf": weights.gguf,
    }


def _check_folder(folder: Path, force: bool, *protected: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Give --out a folder.")
    if any(folder.is_relative_to(path) for path in protected):
        raise UsageError(f"{folder} is among the files that are exported from. Give --out another folder.")
    if folder.exists() and any(folder.iterdir()) and not force:
        raise UsageError(f"{folder} is not empty. Give --out another folder, or pass --force to write into it.")


def _merged(home: Home, weights: Weights, scratch: Path) -> Weights:
    from ...models.merging import Trained  # It brings in torch.

    gap = Trained(weights.model, weights.folder).merge(scratch, _played(home, weights))
    return replace(weights, folder=scratch, gap=gap)


def _played(home: Home, weights: Weights) -> list[tuple[list[int], list[int]]]:
    """Contexts to measure a gap on, each with the places that the policy sampled."""
    if not (run := weights.source.run):
        return []
    store = EpisodeStore(home, run.name)
    episodes = store.read(weights.source.step, limit=GAP_EPISODES) or store.read(limit=GAP_EPISODES)
    return [row for episode in episodes for row in episode.contexts() if row[1]]


def _write(files: Files, scratch: Path, folder: Path) -> None:
    for name, content in files.items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (scratch / name).write_bytes(content)
        elif content != scratch / name:
            shutil.copyfile(content, scratch / name)
    folder.mkdir(exist_ok=True)
    for name in outdated([path.name for path in folder.iterdir() if path.is_file()], files):
        (folder / name).unlink()
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).replace(folder / name)
