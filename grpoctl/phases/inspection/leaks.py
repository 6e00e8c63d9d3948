"""Finding references that stand in their own prompts, for `check`."""

import re
from collections.abc import Sequence

from ...core.messages import Message
from ...core.task import Task


def find_leaks(prompts: Sequence[tuple[Task, Sequence[Message]]]) -> tuple[str, bool] | None:
    """Say which prompts hold their reference, and if that is systematic: most do, and far fewer hold another's."""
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
    systematic, first = len(own) / len(rows) - by_chance > 0.5, own[0].source or own[0].id
    cure = " Unless the task is to copy it, pick the columns with --prompt." if systematic else ""
    said = f"The reference stands in its own prompt in {len(own)} of {len(rows)} tasks, such as {first}.{cure}"
    return said, systematic


def _reference(task: Task) -> str:
    value = next((value for key, value in task.data.items() if key.lower() == "answer"), None)
    return " ".join(str(value).split()) if isinstance(value, str | int | float) else ""


def _holds(text: str, answer: str) -> bool:
    """Whether the text holds the answer as whole words: 7 is not in 17 or 7.5."""
    return answer in text and bool(re.search(rf"(?<!\w)(?<!\d[.,]){re.escape(answer)}(?![.,]\d)(?!\w)", text))
