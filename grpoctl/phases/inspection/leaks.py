"""Finding references that stand in their own prompts, for `check`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...core.messages import Message
from ...core.task import Task


@dataclass(frozen=True)
class Leaks:
    """Tasks whose prompt holds their reference. `systematic`: most do, and far fewer hold another task's."""

    tasks: list[Task]
    of: int
    systematic: bool

    def __str__(self) -> str:
        first = self.tasks[0]
        return (
            f"The reference stands in its own prompt in {len(self.tasks)} of {self.of} tasks, such as "
            f"{first.source or first.id}. "
            + ("Unless the task is to copy it, pick the columns with --prompt." if self.systematic else "")
        ).strip()


def find_leaks(prompts: Sequence[tuple[Task, Sequence[Message]]]) -> Leaks | None:
    rows = [
        (task, answer, " ".join(word for message in prompt for word in message.content.split()))
        for task, prompt in prompts
        if (answer := _reference(task))
    ]
    own = [task for task, answer, text in rows if _holds(text, answer)]
    if not own:
        return None
    halfway = [*rows[len(rows) // 2 :], *rows[: len(rows) // 2]]
    others = [
        _holds(text, other) for (_, answer, text), (_, other, _) in zip(rows, halfway, strict=True) if other != answer
    ]
    by_chance = sum(others) / len(others) if others else 0.0
    return Leaks(own, len(rows), len(own) / len(rows) - by_chance > 0.5)


def _reference(task: Task) -> str:
    value = next((value for key, value in task.data.items() if key.lower() == "answer"), None)
    return " ".join(str(value).split()) if isinstance(value, str | int | float) else ""


def _holds(text: str, answer: str) -> bool:
    """Whether the text holds the answer as whole words: 7 is not in 17 or 7.5."""
    return answer in text and bool(re.search(rf"(?<!\w)(?<!\d[.,]){re.escape(answer)}(?![.,]\d)(?!\w)", text))
