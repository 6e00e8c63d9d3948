"""The environment behind `--tool` and `--mcp`: it answers the calls of each reply, until one has none."""

import copy
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

from ...core.env import Env, Step
from ...core.errors import UsageError
from ...core.messages import Message
from ...core.task import Split, Task
from .tool import Mistake, Tool, by_name

ToolSource = Callable[[ExitStack], Sequence[Tool]]
"""Gives one episode its tools. What it puts on the stack is released when the episode ends."""


class ToolLoop(Env):
    """Laid over the `prompts` environment, which has the tasks and their prompts."""

    defaults: ClassVar[Mapping[str, Any]] = {"rollout.max_turns": 8, "rollout.max_new_tokens": 512}

    def __init__(self) -> None:
        self._offered: dict[str, Tool] = {}
        self._held = ExitStack()

    def offer(self, sources: Sequence[ToolSource]) -> None:
        """List these before the tools that it has, as TRL lists functions before an environment's methods."""
        self._offered = by_name([*(tool for source in sources for tool in source(self._held)), *self._offered.values()])
        self.tools = [tool.schema for tool in self._offered.values()]

    def tasks(self, split: Split) -> Sequence[Task]:
        tasks = super().tasks(split)
        if own := next((task for task in tasks if self.tools and task.data.get("tools")), None):
            raise UsageError(f"{own.source}: the run has tools, and so has the column `tools`. Rename the column.")
        return tasks

    def step(self, reply: Message) -> Step:
        if not (calls := reply.extra.get("tool_calls")):
            return self.stop()
        results, failures = [], 0
        for call in calls:
            name, arguments = call["function"]["name"], call["function"].get("arguments", {})
            try:
                parts = self._result(name, arguments)
            except Mistake as mistake:
                parts, failures = [str({"error": str(mistake)})], failures + 1  # In TRL's words.
            results.append(Message.from_parts("tool", parts, {"name": name}, between="\n"))
        return Step(results, parts={"tool_calls": len(calls), "tool_failures": failures})

    def stop(self) -> Step:
        return Step(done=True, parts={"tool_calls": 0, "tool_failures": 0})

    def close(self) -> None:
        self._held.close()

    def _result(self, name: str, arguments: object) -> Sequence[str]:
        if name not in self._offered:
            raise Mistake(f"Tool {name} not found.")
        if not isinstance(arguments, Mapping):
            raise Mistake("The arguments must be an object.")
        return self._offered[name].call(copy.deepcopy(arguments))  # The stored reply may hold them too.


@functools.cache
def over(prompts: type[Env]) -> type[Env]:
    return types.new_class("Tools", (ToolLoop, prompts))
