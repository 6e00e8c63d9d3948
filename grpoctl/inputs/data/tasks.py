"""The rows of a user's file as tasks, each with a prompt."""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...core.errors import UsageError
from ...core.messages import PREFILL, Message
from ...core.seeds import content_id
from ...core.settings import DataSettings
from ...core.task import Task
from .chats import unpacked
from .columns import CHATS, SYSTEMS, Data, Layout, as_text, at, carried_by, cell, with_carried
from .image_rows import images_of, placed, read_with_images
from .known_layouts import choose_layout, layout_if_any
from .rows import Row

_LOWERED = ("prompt", "text", "question", "messages", "split")


def read_tasks(source: str, settings: DataSettings | None = None, whole_rows: bool = False) -> list[Task]:
    """The rows of a file or data set as tasks, as the `prompts` environment reads them.

    `settings` is an environment's `context.data`, which has `--prompt` and `--answer`. A task's `data` has `prompt`,
    which is a string or a list of messages, and the row's other columns. With `whole_rows`, as for an agent, it keeps
    every column, and has a `prompt` only where the columns make clear what that is. A row's images are in `images`,
    and `prompt_of` puts them in their places.
    """
    settings = settings or DataSettings()
    rows = read_with_images(source, settings, guess=whole_rows)
    layout = (layout_if_any if whole_rows else choose_layout)(rows, source, settings.prompt, settings.answer)
    if layout.prompt:
        tasks = _told_apart([_task(row, layout, settings.continue_final_message) for row in rows])
    else:
        tasks = numbered(list(map(_without_prompt, rows)))
    pairs = [(_with_references(task, row.data, layout), row) for task, row in zip(tasks, rows, strict=True)]
    return [replace(task, data={**row.data, **task.data}) if whole_rows else task for task, row in pairs]


def prompt_of(task: Task) -> list[Message]:
    """The messages of a task from `read_tasks`, with its images, `system`, `tools` and `chat_template_kwargs`."""
    return with_carried(placed(_messages(task.data["prompt"]), images_of(task.data)), carried_by(task.data))


def _messages(prompt: Any) -> list[Message]:
    return [Message("user", prompt)] if isinstance(prompt, str) else [Message.of(message) for message in prompt]


def numbered(tasks: Sequence[Task]) -> list[Task]:
    """A task that repeats is kept, with a warning, and its id gains a number."""
    seen: Counter[str] = Counter()
    kept, repeats = [], []
    for task in tasks:
        seen[task.id] += 1
        kept.append(task if seen[task.id] == 1 else replace(task, id=f"{task.id}-{seen[task.id]}"))
        repeats += [task.source or task.id] * (seen[task.id] > 1)
    if repeats:
        named = ", ".join(repeats[:3]) + (f" and {len(repeats) - 3} more" if repeats[3:] else "")
        warnings.warn(f"Tasks that repeat an earlier one, and so count again: {named}.", stacklevel=1)
    return kept


def _task(row: Row, layout: Layout, continued: bool) -> Task:
    with at(row.source):
        data = {key.lower() if key.lower() in _LOWERED else key: value for key, value in row.data.items()}
        if len(data) < len(row.data):
            raise UsageError(f"two columns differ only in letter case ({', '.join(row.data)}). Rename one.")
        column, found = layout.column_in(data).lower(), layout.prompt_in(data)
        prompt = found if isinstance(found, str) else _asking([m.to_dict() for m in found], column, data, continued)
        layout.carried_in(data)
        if images := images_of(data):
            placed(_messages(prompt), images)
    if column in ("text", "question"):
        data[column] = prompt  # Reward functions written for the file ask for it by this name.
    elif column in ("prompt", *CHATS):
        data = {key: value for key, value in data.items() if key.lower() != column}
    for name in {*SYSTEMS} & {*map(str.lower, layout.shown)}:  # It is in the prompt's text, so is no system message.
        data = _set_aside(data, name)
    # As text, so that the id is the same in a CSV file. Notes in other columns do not make another task.
    answers = [str(value) for key, value in data.items() if key.lower() == "answer" and value is not None]
    columns = {"prompt": prompt, **_set_aside(data, "prompt")}
    return Task(content_id(prompt, answers, *images), columns, source=row.source, **_labels(data))


def _without_prompt(row: Row) -> Task:
    """The task that a whole row is. Its id is the same in any split, and in a CSV file."""
    data = {"split" if key.lower() == "split" else key: value for key, value in row.data.items()}
    columns = {key.lower(): as_text(value) for key, value in data.items() if key != "split" and value not in (None, "")}
    return Task(content_id(columns), data, source=row.source, **_labels(data))


def _asking(chat: list[dict[str, Any]], column: str, data: dict[str, Any], continued: bool) -> list[dict[str, Any]]:
    """A fine-tuning file's chats end with the answer, which the policy must not see."""
    *before, last = chat
    if last["role"] != "assistant":
        return chat
    if not any(message["content"].strip() for message in before):
        raise UsageError("the prompt is empty before the assistant's message. Fill it in or drop the row.")
    if continued or last.get(PREFILL):
        return [*before, last | {PREFILL: True}]
    if column == "prompt":
        raise UsageError(
            "the prompt ends with an assistant message. To have the model continue it, --set "
            "data.continue_final_message=true; or remove it, and start every reply alike with --prefill TEXT."
        )
    warnings.warn(f"Some `{column}` end with an assistant's reply. It is left out of the prompt.", stacklevel=1)
    if not any(key.lower() == "answer" for key in data):
        data["answer"] = last["content"]
    return before


def _told_apart(tasks: list[Task]) -> list[Task]:
    """Where prompt and answer are not enough, an id takes in the other columns, then a number."""

    def by_columns(task: Task) -> Task:
        columns = {key.lower(): value for key, value in task.data.items() if value is not None and key != "split"}
        return replace(task, id=content_id(columns))

    alike = Counter(task.id for task in tasks)
    return numbered([by_columns(task) if alike[task.id] > 1 else task for task in tasks])


def _with_references(task: Task, row: Data, layout: Layout) -> Task:
    """What the layout keeps under other names, under those that rewards ask for. The id does not depend on it."""
    data = dict(task.data)
    if layout.answer and layout.answer.lower() != "answer":
        data = _set_aside(data, "answer") | {"answer": cell(row, layout.answer)}
    if "test_list" in layout.tests:
        parts = [unpacked(cell(row, column)) or [] for column in layout.tests]
        lines = [line for part in parts for line in (part if isinstance(part, list) else [part])]
        data["tests"] = lines if parts[-1] else None
    elif layout.tests:
        tests, name = (cell(row, column) for column in layout.tests)
        data["tests"] = f"{tests}\ncheck({name})" if "def check(" in str(tests) else tests
        data.setdefault("code_prompt", cell(row, "prompt"))
    return replace(task, data=data)


def _set_aside(data: Data, name: str) -> dict[str, Any]:
    return {f"original_{name}" if key.lower() == name else key: value for key, value in data.items()}


def _labels(data: Data) -> dict[str, Any]:
    """A `scenario` column, and a `difficulty` column where it holds a number."""
    columns = {key.lower(): value for key, value in data.items() if value not in (None, "")}
    labels: dict[str, Any] = {"scenario": str(columns["scenario"])} if "scenario" in columns else {}
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        if math.isfinite(difficulty := float(str(columns["difficulty"]).replace(",", "."))):
            labels["difficulty"] = difficulty
    return labels
