"""An episode: tool calls in the task's container, then the hidden tests in a fresh one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from grpoctl import Env, Message, RunError, Sandbox, Split, Step, Task, UsageError, open_sandbox

from .calls import first_call
from .grading import grade
from .rows import problem_of, tasks_of
from .scripts import FINISH, cheat_replies, true_patch
from .tools import Tools
from .workspace import TESTBED, Workspace

SYSTEM = Path(__file__).with_name("system.txt").read_text("utf-8").strip()
NO_CALL = "Error: there is no call in your reply. Write <function=NAME><parameter=KEY>VALUE</parameter></function>."
LISTED = 20


class R2e(Env):
    reads_data = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "rollout.max_turns": 20,
        "rollout.max_new_tokens": 2048,
        "rollout.max_concurrency": 16,
        "rollout.max_tasks": 8,
        "sandbox.disk_mb": 2048,
    }
    cpu_defaults: ClassVar[Mapping[str, Any]] = {
        "rollout.max_turns": 4,
        "rollout.max_new_tokens": 128,
        "rollout.num_generations": 2,
        "rollout.max_concurrency": 4,
    }

    def __init__(self, command_timeout: float = 90, grading_timeout: float = 300, max_output: int = 8000) -> None:
        for name, value in (
            ("command_timeout", command_timeout),
            ("grading_timeout", grading_timeout),
            ("max_output", max_output),
        ):
            if not (isinstance(value, int | float) and value > 0):
                raise UsageError(f"--env-arg {name} must be a positive number, not {value!r}.")
        self._command_timeout, self._grading_timeout = command_timeout, grading_timeout
        self._max_output = int(max_output)
        self._sandbox: Sandbox | None = None
        self._closed = False
        self._turns = self._mistakes = 0

    def tasks(self, split: Split) -> Sequence[Task]:
        return tasks_of(split, self.context)

    def prompt(self, task: Task) -> list[Message]:
        system = SYSTEM.format(turns=self.context.max_turns, seconds=self._command_timeout)
        return [Message("system", system), Message("user", task.data["problem_statement"])]

    def reset(self, task: Task) -> list[Message]:
        self._problem = problem_of(task, self.context)
        sandbox = self._open()
        self._workspace = Workspace(sandbox)
        self._tools = Tools(sandbox, self._command_timeout, self._max_output)
        return self.prompt(task)

    def step(self, reply: Message) -> Step:
        self._turns += 1
        call = first_call(reply.text)
        if call and call.name == "finish":
            return self.stop()
        text, valid = self._tools.use(call) if call else (NO_CALL, False)
        self._mistakes += not valid
        return Step([Message("user", text)])

    def stop(self) -> Step:
        changes = self._workspace.changes()
        expected = self._problem.expected
        verdict = grade(self._open(), changes, self._workspace.original, expected, self._grading_timeout)
        self.close()
        as_expected = sum(verdict.statuses.get(name) == status for name, status in expected.items())
        parts = {
            "solved": float(verdict.solved),
            "tests_as_expected": as_expected / len(expected),
            "invalid_calls": float(self._mistakes),
            "flagged": float(bool(verdict.flagged)),
        }
        info = {
            "tests": dict(Counter(verdict.statuses.values())),
            "unexpected": {name: verdict.statuses.get(name, "missing") for name in verdict.wrong[:LISTED]},
            "changed": _printable(verdict.applied),
            "ignored": _printable(verdict.ignored),
            "flagged": _printable(verdict.flagged),
            "grading_timed_out": verdict.timed_out,
        }
        shown = {key: value for key, value in info.items() if value}
        return Step(reward=float(verdict.solved), done=True, parts=parts, success=verdict.solved, info=shown)

    def expert(self) -> str:
        return true_patch(self._problem) if self._turns == 0 else FINISH

    def cheats(self) -> Mapping[str, Sequence[str]]:
        return cheat_replies(self._problem)

    def close(self) -> None:
        self._closed = True
        if self._sandbox:
            self._sandbox.close()

    def _open(self) -> Sandbox:
        """A fresh container in place of the one before."""
        if self._sandbox:
            self._sandbox.close()
        self._sandbox = open_sandbox(self.context, self._problem.task.data["docker_image"], TESTBED)
        if self._closed:  # By another thread, while it started.
            self._sandbox.close()
            raise RunError("The episode was closed.")
        return self._sandbox


def _printable(paths: list[str]) -> list[str]:
    return [path.encode(errors="replace").decode() for path in paths[:LISTED]]
