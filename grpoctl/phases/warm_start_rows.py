"""`--data` for `sft` and `dpo`: rows in TRL's standard and conversational formats."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from ..core.episode import Episode
from ..core.errors import UsageError
from ..core.messages import Message
from ..core.progress import log
from ..inputs.rows import read_rows
from .warm_start_tokens import Demonstration, transcript

COLUMNS = {"sft": "prompt and completion, messages, or text", "dpo": "chosen and rejected, with or without prompt"}
# Training without these would quietly teach something else than the row means.
UNSUPPORTED_COLUMNS = ("tools", "chat_template_kwargs", "image", "images")
UNSUPPORTED_IN_REPLIES = ("tool_calls", "function_call", "reasoning_content", "thinking")


def from_file(path: str, kind: str) -> list[Demonstration]:
    rows = read_rows(path)
    demonstrations = []
    for row in rows:
        data = {key.lower(): value for key, value in row.data.items() if value is not None}
        if str(data.get("split", "train")).strip().lower().startswith("train"):
            try:
                demonstrations.append(Demonstration(row.source, _sides(data, kind)))
            except UsageError as error:
                raise UsageError(f"{row.source}: {error}") from error
    if not demonstrations:
        raise UsageError(f"No row of {path} has the split `train`. Rename that column to train on every row.")
    if len(demonstrations) < len(rows):
        log.info(f"Left out {len(rows) - len(demonstrations)} rows whose split is not `train`.")
    return demonstrations


def _sides(data: Mapping[str, Any], kind: str) -> tuple[Episode, ...] | tuple[str, ...]:
    if unsupported := [name for name in UNSUPPORTED_COLUMNS if data.get(name)]:
        raise UsageError(f"the column {unsupported[0]} is not supported. Put what it says into the messages' text.")
    if data.get("label") is False:
        raise UsageError("its label is false, and unpaired preferences are not supported. Drop such rows.")
    if kind == "dpo" and data.keys() >= {"chosen", "rejected"}:
        return _pair(data)
    if kind == "sft" and data.keys() >= {"prompt", "completion"}:
        return (_checked(_chat(data["prompt"], "user"), _chat(data["completion"], "assistant")),)
    if kind == "sft" and "messages" in data:
        messages = _chat(data["messages"], "user")
        first = next((place for place, message in enumerate(messages) if message.role == "assistant"), len(messages))
        return (_checked(messages[:first], messages[first:]),)
    if kind == "sft" and "text" in data:
        return (_text(data["text"]),)
    raise UsageError(f"{kind} needs the columns {COLUMNS[kind]} (found: {', '.join(data):.200}).")


def _pair(data: Mapping[str, Any]) -> tuple[Episode, ...] | tuple[str, ...]:
    values = [_parsed(data[side]) for side in ("chosen", "rejected")]
    if "prompt" not in data and not any(isinstance(value, list) for value in values):
        return tuple(map(_text, values))
    chosen, rejected = (_chat(value, "assistant") for value in values)
    if "prompt" in data and all(side[0].role == "assistant" for side in (chosen, rejected)):
        return tuple(_checked(_chat(data["prompt"], "user"), side) for side in (chosen, rejected))
    shared = 0  # Each side is a whole chat, and the prompt is what they begin with.
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    return tuple(_checked(side[:shared], side[shared:]) for side in (chosen, rejected))


def _checked(prompt: list[Message], completion: list[Message]) -> Episode:
    replies = [message for message in completion if message.role == "assistant"]
    if not any(message.content.strip() for message in prompt):
        raise UsageError("the prompt is empty, or the two sides do not share it. Fill it in or drop the row.")
    if unsupported := [key for reply in replies for key in UNSUPPORTED_IN_REPLIES if reply.extra.get(key)]:
        raise UsageError(f"a reply has {unsupported[0]}. Write that into its content, as the model should say it.")
    if not replies:
        raise UsageError("there is no assistant's reply to learn from. Add one or drop the row.")
    return transcript(prompt, completion)


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"expected some text, not {value!r:.80}.")
    return value


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("[") and '"role"' in value:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)  # A chat in a CSV cell.
    return value


def _chat(value: Any, role: str) -> list[Message]:
    """Plain text is one message of `role`, since the policy only ever plays through its chat template."""
    value = _parsed(value)
    if isinstance(value, str | int | float):
        return [Message(role, value if isinstance(value, str) else json.dumps(value))]
    if value and isinstance(value, list) and all(isinstance(item, dict) for item in value):
        with contextlib.suppress(TypeError):
            return [_message(item) for item in value]
    raise UsageError(f"expected text, or a list of messages with a role and text as content, not {value!r:.80}.")


def _message(item: dict[str, Any]) -> Message:
    fields = {key.lower(): value for key, value in item.items() if value is not None}  # Parquet pads with None.
    parts = fields.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        fields["content"] = "".join(part.get("text") for part in parts)
    return Message.of(fields | {"role": str(fields.get("role", "")).lower()})
