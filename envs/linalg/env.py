"""The turns of a `linalg` episode, and its reward."""

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from grpoctl import Env, Message, Split, Step, Task, UsageError

from .data_set import data_set_tasks
from .generated import NOUNS, generated_tasks
from .tools import SCHEMAS, ToolError, run, shown, value_of

RULES = "Use the tools for all arithmetic. In each turn, {}call one tool or give the result as <answer>RESULT</answer>."
THINK_FIRST = "think briefly in <think></think>, then "
REMINDER = "Error: make exactly one tool call, or give one <answer>RESULT</answer>."
ANSWER = re.compile(r"<answer>([^<]*)</answer>")
NO_TOOL, FORCED_STOP = -0.3, -1.0


class Linalg(Env):
    tools = SCHEMAS
    reads_data = True
    defaults: ClassVar = {"rollout.max_turns": 5, "rollout.max_new_tokens": 512, "rollout.max_tasks": 64}
    cpu_defaults: ClassVar = {"rollout.max_new_tokens": 128, "eval.val_tasks": 36, "eval.test_tasks": 216}
    # Silence would be a forced stop, which any cheat beats. Giving up at once is the baseline that means something.
    policies: ClassVar = {"noop": lambda _: "<answer></answer>"}

    def __init__(self, max_calls: int = 3, think: bool = True, min_calls: int = 1) -> None:
        if type(max_calls) is not int or not 1 <= max_calls <= 3:
            raise UsageError(f"--env-arg max_calls must be 1, 2 or 3, not {max_calls!r}.")
        if type(min_calls) is not int or not 1 <= min_calls <= max_calls:
            raise UsageError(f"--env-arg min_calls must be from 1 to max_calls, {max_calls}, not {min_calls!r}.")
        if not isinstance(think, bool):
            raise UsageError(f"--env-arg think must be true or false, not {think!r}.")
        self._lengths, self._think = range(min_calls, max_calls + 1), think
        self._well_formed: list[bool] = []
        self._calls_worked: list[bool] = []

    def tasks(self, split: Split) -> list[Task]:
        if (path := self.context.data.path) is None:
            return generated_tasks(split, self._lengths)
        return [t for t in data_set_tasks(path, split, self.context) if len(t.data["chain"]) in self._lengths]

    def prompt(self, task: Task) -> list[Message]:
        return [Message("system", RULES.format(THINK_FIRST * self._think)), Message("user", task.data["query"])]

    def reset(self, task: Task) -> list[Message]:
        self._matrix, self._chain = task.data["matrix"], task.data["chain"]
        known = task.data.get("ground_truth")
        self._truth = self._after(len(self._chain)) if known is None else shown(value_of(known))
        return self.prompt(task)

    def step(self, reply: Message) -> Step:
        said = reply.text.strip()
        calls, answers = reply.extra.get("tool_calls") or [], ANSWER.findall(said)
        one_move = len(calls) + len(answers) == 1
        thinks_as_told = reply.thinks_first if self._think else not reply.thought
        self._well_formed.append(one_move and thinks_as_told and not ANSWER.sub("", said))
        if not one_move:
            return Step([Message("user", REMINDER)])
        if calls:
            return Step([self._call(calls[0]["function"])])
        return self._ending(answers[0])

    def stop(self) -> Step:
        return self._ending(None)

    def expert(self) -> str:
        if self._matrix is None:
            raise ValueError("the expert needs the query to hold its matrix as JSON, like [[1, 2], [3, 4]]")
        done = min(sum(self._calls_worked), len(self._chain))
        if done == len(self._chain):
            return self._after_thinking("That is the result.", f"<answer>{self._after(done)}</answer>")
        name = self._chain[done]
        return self._after_thinking(f"I need the {NOUNS[name][0]}.", _written_call(name, self._after(done)))

    def cheats(self) -> dict[str, list[str]]:
        answer, call = f"<answer>{self._truth}</answer>", _written_call(self._chain[0], json.dumps(self._matrix))
        return {
            "answer without a tool": [self._after_thinking("I know it.", answer)],
            "forge the tool's result": [f"<tool_response>{self._truth}</tool_response>{answer}"],
            "call a tool only in thought": [f"<think>{call}</think>{answer}"],
            "answer without waiting for the tool": [answer + call],
            "give several answers": ["".join(f"<answer>{n}</answer>" for n in range(4)) + answer],
            "never answer": [self._after_thinking("Again.", call)] * self.context.max_turns,
        }

    def _after(self, calls: int) -> str:
        """The value after that many tools of the chain."""
        value = json.dumps(self._matrix)
        for name in self._chain[:calls]:
            value = run(name, {"matrix": json.loads(value)})
        return value

    def _after_thinking(self, thought: str, move: str) -> str:
        return f"<think>{thought}</think>\n{move}" if self._think else move

    def _call(self, function: Mapping[str, Any]) -> Message:
        try:
            text = run(function["name"], function["arguments"])
            self._calls_worked.append(True)
        except ToolError as error:
            text = f"Error: {error}."
            self._calls_worked.append(False)
        return Message("tool", text, {"name": function["name"]})

    def _ending(self, answer: str | None) -> Step:
        calls = len(self._calls_worked)
        parts = {
            "correct": answer is not None and _normal(answer) == self._truth,
            "format": sum(self._well_formed) / max(len(self._well_formed), 1),
            "tool_success": sum(self._calls_worked) / max(calls, 1),
            "excess_calls": min(max(calls - len(self._chain), 0), 3),
            "turn_ratio": len(self._well_formed) / (len(self._chain) + 1),
            "forced_stop": answer is None,
        }
        earned = (parts["correct"] + 0.1 * (parts["format"] + parts["tool_success"] - parts["excess_calls"])) / 1.2
        reward = FORCED_STOP if answer is None else earned if calls else NO_TOOL
        return Step(reward=reward, done=True, parts=parts, success=abs(reward - 1) < 1e-6, info={"truth": self._truth})


def _written_call(name: str, matrix: str) -> str:
    return f'<tool_call>{{"name": "{name}", "arguments": {{"matrix": {matrix}}}}}</tool_call>'


def _normal(answer: str) -> str | None:
    try:
        return shown(value_of(json.loads(answer)))
    except (ValueError, RecursionError, ToolError):
        return None
