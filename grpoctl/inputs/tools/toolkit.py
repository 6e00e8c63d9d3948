"""The tools that `--tool` and `--mcp` name, for a whole run."""

from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, cast

from ...core.env import Env
from ...core.errors import UsageError
from ...core.seeds import content_id
from ...core.settings import EnvSettings
from ..code.plugins import code_hash, find_env, find_function
from .functions import function_tool
from .loop import ToolLoop, ToolSource, over
from .mcp_commands import script_hashes
from .mcp_servers import McpServer


def env_with_tools(name: str, has_tools: bool) -> type[Env]:
    """The class that plays an environment, given whether the run has tools for it."""
    found = find_env(name)
    if not has_tools or issubclass(found, ToolLoop):
        return found
    if name != "prompts":
        raise UsageError(
            f"--tool and --mcp are for the tasks of --data FILE, or for a class written for TRL, and not for {name}. "
            "An environment of your own lists its tools in `tools`."
        )
    return over(cast(Any, found))


def tools_hash(settings: EnvSettings) -> str | None:
    """A hash of the code of each function and each server's scripts, wherever they lie. None without tools."""
    code = [(spec.rpartition(":")[2], code_hash(spec)) for spec in settings.tools]
    return content_id(code, *map(script_hashes, settings.mcp)) if settings.has_tools else None


class Toolkit:
    """Nothing is loaded or started until the first environment is equipped: a rescore has no use for it."""

    def __init__(self, settings: EnvSettings, timeout: float, held: ExitStack) -> None:
        self._settings, self._timeout, self._held = settings, timeout, held

    def equip(self, env: Env) -> Env:
        if self._settings.has_tools:
            assert isinstance(env, ToolLoop)
            env.offer(self._sources)
        return env

    @cached_property
    def _sources(self) -> list[ToolSource]:
        functions = [function_tool(find_function(spec), spec.rpartition("/")[2]) for spec in self._settings.tools]
        servers = [
            self._held.enter_context(closing(McpServer(spec, self._settings.mcp_shared, self._timeout))).tools
            for spec in self._settings.mcp
        ]
        return [lambda _: functions, *servers]
