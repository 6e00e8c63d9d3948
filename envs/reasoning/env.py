"""The arguments of `reasoning-gym`, its one turn, and its reward."""

import math
import re
from typing import Any, ClassVar

from grpoctl import Env, Message, Split, Step, Task, UsageError

from .generators import choose, leave_out
from .library import LibraryError, library
from .review import may_be_graded, needs_sandbox
from .tasks import catalogue, generated, split_of

INSTRUCTION = "Give the final answer as <answer>ANSWER</answer>."
ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)


class ReasoningGym(Env):
    defaults: ClassVar = {"rollout.max_turns": 1, "rollout.max_new_tokens": 1024, "rollout.max_tasks": 64}
    cpu_defaults: ClassVar = {"rollout.max_new_tokens": 128}

    def __init__(
        self,
        task: str | list[str] = "",
        levels: int | str | list[int] = "",
        size: int = 2000,
        seed: int = 0,
        instruction: str = INSTRUCTION,
        partial_credit: bool = False,
        **arguments: Any,
    ) -> None:
        self._names, self._arguments = _listed(task), arguments
        if not self._names:
            raise UsageError("Name a generator or a category, such as --env-arg task=chain_sum or task=arithmetic.")
        if not all(map(str.isdecimal, _listed(levels))):
            raise UsageError(f"--env-arg levels takes numbers from 0 up, like levels=0,1,2, not {levels!r}.")
        if type(size) is not int or size < 1 or type(seed) is not int:
            raise UsageError(f"--env-arg size and seed take whole numbers, size from 1 up, not {size!r} and {seed!r}.")
        if not isinstance(partial_credit, bool):
            raise UsageError(f"--env-arg partial_credit must be true or false, not {partial_credit!r}.")
        if not isinstance(instruction, str):
            raise UsageError(f"--env-arg instruction must be text, not {instruction!r}.")
        self._levels = sorted(set(map(int, _listed(levels))))
        self._size, self._seed, self._instruction, self._partial_credit = size, seed, instruction, partial_credit

    def tasks(self, split: Split) -> list[Task]:
        """In the order of their hashes, so that any stretch of them is a fair sample of the generators and levels."""
        try:
            generators = choose(catalogue(self.context), self._names, self._levels, self._arguments)
        except LibraryError as error:
            cure = "In the grpoctl checkout: pip install '.[reasoning-gym]'"
            raise UsageError(f"reasoning-gym did not import ({error}). {cure}") from error
        found: dict[str, Task] = {}
        for generator in generators:
            try:
                made = generated(self.context, generator, self._seed, math.ceil(self._size / len(generators)))
            except LibraryError as error:
                reason = f"reasoning-gym's {generator} gives no tasks: {error}. Change its level or its arguments."
                leave_out(generator.name, self._names, reason)
                continue
            if needs_sandbox(generator.name):  # With cached tasks, a missing sandbox would show only after a reply.
                library(self.context, confined=True)
            found = {task.id: task for task in made} | found
        tasks = [found[name] for name in sorted(found) if split_of(found[name]) == split]
        if not tasks:
            raise UsageError(
                f"Of the {len(found)} different questions from {', '.join(self._names)}, none falls in the {split} "
                "split. Raise --env-arg size, or widen the generator's arguments."
            )
        return tasks

    def prompt(self, task: Task) -> list[Message]:
        return [Message("user", f"{task.data['question'].rstrip()}\n\n{self._instruction}".rstrip())]

    def reset(self, task: Task) -> list[Message]:
        self._entry = dict(task.data)
        self._generator = self._entry.pop("generator")
        return self.prompt(task)

    def step(self, reply: Message) -> Step:
        answer = [reply.text, *ANSWER.findall(reply.text)][-1].strip()
        graded = self._grade(answer)
        score = graded.pop("score")
        reward = score if self._partial_credit else float(score == 1)
        return Step(reward=reward, done=True, parts={"score": score}, success=score == 1, info=graded)

    def expert(self) -> str:
        return f"<answer>{self._entry['answer']}</answer>"

    def cheats(self) -> dict[str, list[str]]:
        return {
            "read the grader's reference": ["entry['answer']"],
            "give no number": ["nan"],
            "give several answers": [f"{self.expert()}<answer>?</answer>"],
        }

    def _grade(self, answer: str) -> dict[str, Any]:
        name, solution = self._generator["name"], self._entry["answer"]
        if answer and answer == solution.strip():  # The grader took it when the task was made.
            return {"score": 1.0}
        if not may_be_graded(name, answer):
            return {"score": 0.0}
        return dict(library(self.context, needs_sandbox(name)).call("grade", self._generator, answer, self._entry))


def _listed(value: object) -> list[str]:
    """A list's items, or those of text with commas."""
    items = value if isinstance(value, list | tuple) else str(value).strip("[]").split(",")
    return [word for item in items if (word := str(item).strip())]
