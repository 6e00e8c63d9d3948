"""The tasks of `--agent` and `--agent-command`: the rows of a file, whole. The agent itself plays them."""

from collections.abc import Mapping
from typing import Any, ClassVar

from grpoctl import Message, Task, read_tasks

from .prompts import Prompts


class AgentTasks(Prompts):
    rewarded = True
    defaults: ClassVar[Mapping[str, Any]] = {"rollout.max_turns": 100, "rollout.max_new_tokens": 1024}
    cpu_defaults: ClassVar[Mapping[str, Any]] = {"rollout.max_new_tokens": 256}

    def read(self, path: str) -> list[Task]:
        return read_tasks(path, self.context.data, whole_rows=True)

    def identity(self, task: Task) -> object:
        """A row without a prompt stands for itself. Its id is made of all its columns, and a repeat's number."""
        return super().identity(task) if "prompt" in task.data else task.id.partition("-")[0]

    def prompt(self, task: Task) -> list[Message]:
        """Nothing: only the agent knows what it will ask."""
        return []
