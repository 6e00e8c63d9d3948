"""What a run's results depend on besides its settings."""

import hashlib
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from ...core.errors import UsageError
from ...core.progress import log
from ...core.settings import Settings
from ...inputs.code.plugins import GLOBALS, code_hash, parse_reward, reward_hashes
from ...registry.files import digest
from .references import Reference

LIBRARIES = ("grpoctl", "torch", "transformers", "peft", "trl", "bitsandbytes")
EDGE_BYTES = 2**20


class Changed(UsageError):
    """An input is not what it was when the run began."""

    def __init__(self, run: str, inputs: Sequence[str], cure: str = "") -> None:
        self.inputs = inputs
        super().__init__(
            f"{run} cannot go on, because {' and '.join(inputs)} changed since it began. "
            f"Put that back as it was, or start a new run.\n{cure}".strip()
        )


def installed_version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()} | {library: installed_version(library) for library in LIBRARIES}
    return {name: number for name, number in found.items() if number}


def input_hashes(settings: Settings, start: Reference) -> dict[str, str]:
    """By what a user would call each input."""
    hashes = {
        "the environment's code": code_hash(settings.env.name),
        "the policy's code": code_hash(settings.rollout.policy or ""),
        "the teacher's code": code_hash(settings.teacher.policy or ""),
        "the starting adapter": start.fingerprint(),
        "the model's folder": _weights_hash(settings.model.name),
    }
    hashes |= reward_input_hashes(settings)
    files = {
        "data": settings.data.path,
        "eval data": settings.data.eval_path,
        "chat template": settings.model.chat_template,
    }
    for name, path in files.items():
        hashes[f"the {name} file"] = digest(Path(path)) if path and Path(path).is_file() else None
    return {name: value for name, value in hashes.items() if value}


def reward_input_hashes(settings: Settings) -> dict[str, str]:
    hashes: dict[str, str | None] = {}
    for reward in map(parse_reward, settings.reward.functions):
        hashes |= reward_hashes(reward) | {f"the weights of the reward {reward.name}": _weights_hash(reward.model)}
    return {name: value for name, value in hashes.items() if value}


def of_a_reward(hashed: str) -> bool:
    """Whether one of the names in `input_hashes` is a reward's."""
    return " of the reward " in hashed


def _weights_hash(model: str | None) -> str | None:
    """Hash the ends of each file of weights: other training changes those too, and reading all could take minutes."""
    if not model or not Path(model).is_dir():
        return None
    hashed = hashlib.sha256()
    for path in sorted(file for suffix in ("safetensors", "bin") for file in Path(model).glob(f"*.{suffix}")):
        with path.open("rb") as file:
            hashed.update(file.read(EDGE_BYTES))
            file.seek(max(path.stat().st_size - EDGE_BYTES, 0))
            hashed.update(file.read())
    return hashed.hexdigest()


def refuse_changes(run: str, stored: Mapping[str, Any], present: Mapping[str, Any]) -> None:
    """Raise if an input's hash changed. A script's globals only warn: one may be a time, which cannot be put back."""
    differing = [name for name in stored if stored[name] != present.get(name)]
    if changed := [name for name in differing if not name.startswith(GLOBALS)]:
        raise Changed(run, changed)
    if differing:
        log.warning(f"Since {run} began, {' and '.join(differing)} changed. Its grades from here on may differ.")
