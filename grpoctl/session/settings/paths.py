"""Making the paths in settings absolute, so that a resume works from any folder."""

from pathlib import Path

from ...core.env import Env
from ...core.errors import UsageError
from ...core.layers import (
    Layer,
    as_source,
    build,
    of_source,
    source_names,
    within,
)
from ...core.mixture import naming
from ...core.source_entries import MIX
from ...inputs.code.plugins import absolute, parse_reward
from ...inputs.tools.mcp_commands import from_anywhere
from .agents import with_agent


def normalised(layer: Layer) -> Layer:
    settings, layer = build(layer), with_agent(dict(layer))
    for name in source_names(layer):
        with naming(name):
            layer |= as_source(name, normalised(of_source(layer, name)))
        layer |= dict.fromkeys(within(layer, f"{MIX}.{name}.weight"), settings.mix[name].weight)
    if "rollout.task_ids" in layer:
        layer["rollout.task_ids"] = settings.rollout.task_ids
    for key in ("env.name", "env.agent", "rollout.policy", "teacher.policy"):
        if layer.get(key):
            layer[key] = absolute(str(layer[key]))
    if "env.tools" in layer:
        layer["env.tools"] = list(map(absolute, settings.env.tools))
    if "env.mcp" in layer:
        layer["env.mcp"] = list(map(from_anywhere, settings.env.mcp))
    if "reward.functions" in layer:
        layer["reward.functions"] = list(map(absolute_reward, settings.reward.functions))
    for key in ("data.path", "data.eval_path", "warm_start.data", "model.name", "model.chat_template"):
        if layer.get(key) and (path := Path(str(layer[key])).expanduser()).exists():
            layer[key] = str(path.resolve())
        elif key == "model.chat_template" and layer.get(key):
            raise UsageError(f"There is no chat template at {layer[key]}.")
    return layer


def absolute_reward(spec: str) -> str:
    target = parse_reward(spec).target
    return spec.replace(target, absolute(target), 1)


def absolute_paths(layer: Layer, env_class: type[Env]) -> Layer:
    """Make the environment's path arguments absolute. A URL, or a name that is no path, stays as it is."""
    given = {key: layer.get(key) for key in (f"env.args.{name}" for name in env_class.path_arguments)}
    paths = {key: Path(value).expanduser() for key, value in given.items() if value and isinstance(value, str)}
    return {key: str(path.resolve()) for key, path in paths.items() if path.exists()}
