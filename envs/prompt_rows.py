"""Turning a row of a user's file into a task of the `prompts` environment."""

import contextlib
import json
import math
import warnings
from collections.abc import Mapping
from typing import Any

from grpoctl import Message, Split, Task, UsageError, content_id

_PROMPT_COLUMNS = ("prompt", "text", "question", "messages")
_SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def task_of(row: Mapping[str, Any], source: str) -> Task:
    data = {key.lower() if key.lower() in (*_PROMPT_COLUMNS, "split") else key: value for key, value in row.items()}
    if len(data) < len(row):
        raise UsageError(f"{source}: two columns differ only in letter case ({', '.join(row)}). Rename one.")
    column = next((name for name in _PROMPT_COLUMNS if name in data), None)
    if column is None:
        raise UsageError(
            f"{source}: no prompt. Name its column prompt, text, question or messages (found: {', '.join(row):.200})."
        )
    prompt = _prompt(data.pop(column), source)
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        prompt = _without_reply(prompt, column, data, source)
    if not any(message.content.strip() for message in messages_of(prompt)):
        raise UsageError(f"{source}: the prompt is empty. Fill it in or drop the row.")
    # As text, so that the id is the same in a CSV file. Notes in other columns do not make another task.
    answers = [str(value) for key, value in data.items() if key.lower() == "answer" and value is not None]
    if column in ("text", "question"):
        data[column] = prompt  # Reward functions written for the file ask for it by this name.
    return Task(content_id(prompt, answers), {"prompt": prompt, **data}, source=source, **_labels(data))


def messages_of(prompt: str | list[dict[str, Any]]) -> list[Message]:
    return [Message("user", prompt)] if isinstance(prompt, str) else [Message.of(message) for message in prompt]


def named_split(task: Task) -> Split:
    value = task.data.get("split")
    if (name := str(value).strip().lower()) not in _SPLIT_NAMES:
        found = "missing" if value is None else repr(value)
        raise UsageError(f"{task.source}: the split is {found}. Write train, val or test, or rename the column.")
    return _SPLIT_NAMES[name]


def _labels(data: Mapping[str, Any]) -> dict[str, Any]:
    """A `scenario` column, and a `difficulty` column where it holds a number."""
    columns = {key.lower(): value for key, value in data.items() if value not in (None, "")}
    labels: dict[str, Any] = {"scenario": str(columns["scenario"])} if "scenario" in columns else {}
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        if math.isfinite(difficulty := float(str(columns["difficulty"]).replace(",", "."))):
            labels["difficulty"] = difficulty
    return labels


def _prompt(value: Any, source: str) -> str | list[dict[str, Any]]:
    if isinstance(value, str) and value.startswith("[") and '"role"' in value:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)  # A chat in a CSV cell.
    if value is None or value == []:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        with contextlib.suppress(TypeError):
            return [_message(item) for item in value]
    raise UsageError(
        f"{source}: a prompt is a string, or a list of messages that each have a role and text as content, "
        f"not {value!r:.80}."
    )


def _message(item: dict[str, Any]) -> dict[str, Any]:
    fields = {key.lower(): value for key, value in item.items() if value is not None}  # Parquet pads with None.
    parts = fields.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        fields["content"] = "".join(part.get("text") for part in parts)
    if not isinstance(fields.get("role"), str):
        raise TypeError("a message needs a role")
    return Message.of(fields | {"role": fields["role"].lower()}).to_dict()


def _without_reply(chat: list[dict[str, Any]], column: str, data: dict[str, Any], source: str) -> list[dict[str, Any]]:
    """A fine-tuning file's `messages` end with the answer, which the policy must not see."""
    if column != "messages":
        raise UsageError(f"{source}: the prompt ends with an assistant message. Move that to a column of its own.")
    warnings.warn("Some `messages` end with an assistant's reply. It is left out of the prompt.", stacklevel=1)
    if not any(key.lower() == "answer" for key in data):
        data["answer"] = chat[-1]["content"]
    return chat[:-1]
