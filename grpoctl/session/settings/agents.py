"""The settings of an agent, which plays in place of an environment."""

from pathlib import Path

from ...core.errors import UsageError
from ...core.layers import Layer
from ...core.settings import Settings

AGENT = "agent"
FLAGS = {"env.agent": "--agent", "env.agent_command": "--agent-command"}


def with_agent(layer: Layer) -> Layer:
    """A layer that names an agent also names its environment, and sets aside any agent below it."""
    given = [flag for key, flag in FLAGS.items() if layer.get(key)]
    if not given:
        return layer
    if given[1:]:
        raise UsageError("A run has one agent. Give --agent or --agent-command, not both.")
    if layer.get("env.name", AGENT) != AGENT:
        raise UsageError(f"{given[0]} plays in place of an environment, on the rows of --data. Drop --env.")
    if layer.get("env.tools") or layer.get("env.mcp"):
        raise UsageError("An agent brings its own tools. Drop --tool and --mcp, or the agent.")
    folder = str(Path(layer.get("env.agent_folder") or "").resolve()) if layer.get("env.agent_command") else None
    return dict.fromkeys(FLAGS) | layer | {"env.name": AGENT, "env.agent_folder": folder}


def check_agent(settings: Settings) -> None:
    """Refuse what an agent lacks, or cannot be combined with."""
    env = settings.env
    if env.name != AGENT:
        return
    if not (env.agent or env.agent_command):
        raise UsageError("Name the agent with --agent FILE.py:FUNCTION or --agent-command CMD, in place of --env.")
    if not settings.data.path:
        raise UsageError("An agent's tasks are the rows of a file. Give it with --data FILE.")
    if env.args:
        raise UsageError("An agent takes no --env-arg. It gets its row, so put what it needs into the data.")
    if settings.ray.address:
        raise UsageError("An agent runs on this machine, beside its gateway. Drop --ray.")
