"""What a REF means: a run, one of its checkpoints, a PEFT folder or a Hub id."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import UsageError, unknown
from ...core.seeds import content_id
from ...registry.checkpoints import best_checkpoint, shipped_checkpoint
from ...registry.files import Stored, digest, stored_files
from ...registry.home import Home
from ...registry.runs import TRAINING_KINDS, Run, all_runs, find_run, get_run
from ...registry.sweeps import refuse_sweep

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
TEMPLATE_FILE = "chat_template.jinja"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (*VOCABULARIES, "tokenizer_config.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")
ADAPTER_FOLDER = (*ADAPTER_FILES, TEMPLATE_FILE, *TOKENIZER_FILES)


@dataclass(frozen=True)
class Reference:
    """The weights that a REF names. `exact` is a REF that will always mean them, and None for the bare base model.

    `folder` holds an adapter, or all weights. `step` is set where it is a checkpoint of `run`, and is 0 for
    the policy that `run` started from.
    """

    exact: str | None = None
    folder: Path | None = None
    run: Run | None = None
    step: int | None = None

    @property
    def adapter_config(self) -> dict[str, Any] | None:
        if self.folder is None or not (file := self.folder / ADAPTER_FILES[0]).exists():
            return None
        try:
            config = json.loads(file.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise UsageError(f"{file} is not JSON: {error}") from error
        if not isinstance(config, dict) or config.get("peft_type") != "LORA":
            raise UsageError(f"{file} does not describe a LoRA adapter, the only kind that grpoctl loads.")
        if config.get("alora_invocation_tokens"):
            raise UsageError(f"{file} describes an activated LoRA, which acts on some tokens only. Use a plain one.")
        return config

    def fingerprint(self) -> str | None:
        if self.folder is None:
            return None
        files = [self.folder / name for name in ADAPTER_FILES if (self.folder / name).exists()]
        return content_id([digest(file) for file in files or [self.folder]])


def resolve(home: Home, ref: str | None) -> Reference:
    if ref is None:
        return Reference()
    name, _, which = ref.partition("@")
    if run := find_run(home, name):
        return _in_run(home, run, which)
    if (path := Path(ref).expanduser()).exists():
        return _in_folder(home, path.resolve())
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not path.parent.exists():
        return _on_hub(name, which or None)
    if "/" in ref:
        raise UsageError(f"There is no folder {ref}. A REF is a run, RUN@STEP, a PEFT folder or a Hub id.")
    raise unknown("run or folder", name, [run.name for run in all_runs(home)])


def played_in(home: Home, run: Run) -> Run:
    """The run that played its episodes, which for a `rescore` is another."""
    return played_in(home, get_run(home, run.parent or "")) if run.kind == "rescore" else run


def _in_run(home: Home, run: Run, which: str) -> Reference:
    refuse_sweep(run)
    if which == "0" and run.played_as in TRAINING_KINDS:
        return _start_of(home, played_in(home, run))
    if run.kind not in TRAINING_KINDS and which in ("", "0"):
        played = resolve(home, run.settings["model"]["adapter"])
        return Reference(played.exact, played.folder, run)
    kept = stored_files(home, run.name, "checkpoint")
    if not kept:
        cure = f" To finish it: grpoctl resume {run.name}" if run.kind in TRAINING_KINDS else ""
        raise UsageError(f"{run.name} has no checkpoint.{cure}")
    named = {"": shipped_checkpoint(home, run), "best": best_checkpoint(home, run), "last": kept[-1]}
    if not (stored := (named | {str(stored.step): stored for stored in kept}).get(which)):
        steps = ", ".join(str(stored.step) for stored in kept)
        raise UsageError(f"{run.name} has no checkpoint {which!r}. It keeps steps {steps}, and 0 is its start.")
    return _checkpoint(run, stored)


def _start_of(home: Home, run: Run) -> Reference:
    start = resolve(home, run.settings["model"]["adapter"])
    if start.fingerprint() != run.hashes.get("start_adapter"):
        raise UsageError(f"{run.name}@0 was {start.exact}, which has changed since. Put that back as it was.")
    return Reference(start.exact, start.folder, run, 0)


def _checkpoint(run: Run, stored: Stored) -> Reference:
    if not stored.intact():
        fault = "is damaged" if stored.path.exists() else "was removed"
        raise UsageError(f"The checkpoint {run.name}@{stored.step} {fault}. To remake it: grpoctl resume {run.name}")
    return Reference(f"{run.name}@{stored.step}", stored.path, run, stored.step)


def _in_folder(home: Home, path: Path) -> Reference:
    for run in all_runs(home) if path.is_relative_to(home.path) else []:
        if path == home.folder(run.name):
            return _in_run(home, run, "")
        for stored in stored_files(home, run.name, "checkpoint"):
            if stored.path == path:
                return _checkpoint(run, stored)
    return Reference(str(path), _adapter_folder(path, str(path)))


def _on_hub(repo: str, revision: str | None) -> Reference:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=list(ADAPTER_FOLDER)))
    except Exception as error:  # The client's errors share no base class.
        cause = str(error).strip().splitlines()[0]
        raise UsageError(f"{repo} is not a run or a folder, and the Hub did not give it: {cause}") from error
    return Reference(f"{repo}@{folder.name}", _adapter_folder(folder, repo))


def _adapter_folder(folder: Path, name: str) -> Path:
    config, *weights = (folder / file for file in ADAPTER_FILES)
    if not config.exists() or not any(file.exists() for file in weights):
        inside = sorted(file.parent.name for file in folder.glob(f"*/{config.name}"))
        cure = f"Did you mean {Path(name) / inside[-1]}?" if inside else "A whole model goes to --model."
        raise UsageError(f"{name} holds no adapter ({config.name} and {weights[0].name}). {cure}")
    return folder
