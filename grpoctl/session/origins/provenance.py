"""What a run's results depend on besides its settings."""

import hashlib
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from ...core.errors import UsageError
from ...core.mixture import key_of, naming, sources_of, split_key
from ...core.progress import log
from ...core.seeds import content_id
from ...core.settings import EnvSettings, Settings
from ...inputs.code.imports import imports_hash
from ...inputs.code.plugins import GLOBALS, code_hash, parse_reward, reward_hashes
from ...inputs.code.user_code import split_spec
from ...inputs.tools.mcp_commands import script_hashes, scripts
from ...inputs.tools.toolkit import tools_hash
from ...registry.files import digest
from ...registry.legacy import describe
from .references import Reference

LIBRARIES = ("grpoctl", "torch", "transformers", "peft", "trl", "bitsandbytes")
EDGE_BYTES = 2**20

Hashes = dict[str, str | None]


class Changed(UsageError):
    """The inputs with these keys are not what they were when the run began."""

    def __init__(self, run: str, inputs: Sequence[str], cure: str = "") -> None:
        self.inputs = inputs
        super().__init__(
            f"{run} cannot go on, because {_listed(inputs)} changed since it began. "
            f"Put that back as it was, or start a new run.\n{cure}".strip()
        )


def _listed(keys: Sequence[str]) -> str:
    return " and ".join(map(describe, keys))


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()} | {library: installed_version(library) for library in LIBRARIES}
    return {name: number for name, number in found.items() if number}


def input_hashes(settings: Settings, start: Reference) -> dict[str, str]:
    """The hash of each input that the settings name, by its key."""
    hashes = {
        **_of_each_source(settings, _source_hashes),
        "start_adapter": start.fingerprint(),
        "model_folder": weights_hash(settings.model.name),
        "chat_template_file": _file_hash(settings.model.chat_template),
        "policy_imports": imports_hash(_files([settings.rollout.policy, *_teachers(settings)])),
        "policy_code": code_hash(settings.rollout.policy or ""),
    }
    return {name: value for name, value in hashes.items() if value}


def reward_input_hashes(settings: Settings) -> dict[str, str]:
    return _of_each_source(settings, _reward_hashes)


def _of_each_source(settings: Settings, hashes: Callable[[Settings], Hashes]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, own in sources_of(settings).items():
        with naming(name):
            found |= {key_of(name, key): value for key, value in hashes(own).items() if value}
    return found


def _teachers(settings: Settings) -> list[str | None]:
    return [own.teacher.policy for own in sources_of(settings).values()]


def _source_hashes(settings: Settings) -> Hashes:
    return {
        "env_code": code_hash(settings.env.name),
        "tool_code": tools_hash(settings.env),
        "agent_code": _agent_hash(settings.env),
        "env_imports": _env_imports_hash(settings.env),
        "teacher_code": code_hash(settings.teacher.policy or ""),
        **_reward_hashes(settings),
        "data_file": _file_hash(settings.data.path),
        "eval_data_file": _file_hash(settings.data.eval_path),
    }


def _reward_hashes(settings: Settings) -> Hashes:
    hashes: Hashes = {}
    for reward in map(parse_reward, settings.reward.functions):
        hashes |= reward_hashes(reward) | {f"reward_weights:{reward.name}": weights_hash(reward.model)}
        hashes[f"reward_imports:{reward.name}"] = imports_hash(_files([reward.target]))
    return hashes


def of_a_reward(key: str) -> bool:
    return split_key(key)[1].startswith("reward_")


def of_globals(key: str) -> bool:
    return split_key(key)[1].startswith(GLOBALS)


def _file_hash(path: str | None) -> str | None:
    return digest(Path(path)) if path and Path(path).is_file() else None


def _agent_hash(env: EnvSettings) -> str | None:
    """Hash an agent's function, or the scripts that its command names."""
    hashes = script_hashes(env.agent_command or "", env.agent_folder or "")
    return content_id(hashes) if hashes else code_hash(env.agent or "")


def _env_imports_hash(env: EnvSettings) -> str | None:
    of_agent = scripts(env.agent_command or "", env.agent_folder or "")
    of_servers = [file for command in env.mcp for file in scripts(command)]
    return imports_hash(_files([env.name, env.agent, *env.tools, *map(str, of_agent + of_servers)]))


def _files(specs: Iterable[str | None]) -> list[Path]:
    """The Python files that specs name."""
    return [named[0] for spec in specs if (named := split_spec(spec or ""))]


def weights_hash(model: str | None) -> str | None:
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
    if changed := [name for name in differing if not of_globals(name)]:
        raise Changed(run, changed)
    if differing:
        log.warning(f"Since {run} began, {_listed(differing)} changed. Its grades from here on may differ.")
