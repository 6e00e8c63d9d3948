"""Chats as files hold them: OpenAI's messages or ShareGPT's turns, as values or as the text of a cell."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from ...core.errors import UsageError
from ...core.messages import Message

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}
_COMMON_MARKERS = r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|<(?:start|end)_of_turn>|\[/?INST\]|<s>|<bos>"

# NumPy writes no comma between the items of an array, and Python would join two strings into one.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\]}])(\s++(?=['"{\[]))?""")


def unpacked(value: Any) -> Any:
    """The list or object that a cell spells in JSON or, as pandas writes it, in Python. Anything else as it is."""
    if not (isinstance(value, str) and (text := value.strip()).startswith(("[", "{"))):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with (
        contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        with_commas = _ITEM_END.sub(lambda end: end[1] + "," * bool(end[2]), text)
        return json.loads(json.dumps(ast.literal_eval(with_commas)))
    return value


def is_chat(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, list)
    keys = all(re.search(rf"[\"']({names})[\"']\s*:", value, re.I) for names in ("role|from", "content|value"))
    return bool(re.match(r"\s*\[\s*\{", value)) and value.rstrip().endswith("]") and keys


def chat_of(value: Any) -> list[Message]:
    items = unpacked(value)
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        with contextlib.suppress(TypeError):
            return [_message(item) for item in items]
    raise UsageError(
        f"expected a string, or a list of messages that each have a role and text as content, not {value!r:.80}."
    )


def _message(item: dict[str, Any]) -> Message:
    fields = {key.lower(): value for key, value in item.items() if value is not None}  # Parquet pads with None.
    if "role" not in fields and fields.keys() >= {"from", "value"}:
        speaker, said = str(fields.pop("from")).strip().lower(), fields.pop("value")
        fields["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
        if fields["role"] not in ("system", "user", "assistant", "tool"):
            raise UsageError(f"a turn is from {speaker!r}. Write system, human or gpt.")
        call = {"type": "function", "function": unpacked(said)}
        fields |= {"tool_calls": [call]} if speaker == "function_call" else {"content": said}
    parts = fields.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        fields["content"] = "".join(part.get("text") for part in parts)
    if not isinstance(fields.get("role"), str):
        raise TypeError("a message needs a role")
    if isinstance(calls := unpacked(fields.get("tool_calls")), list):
        fields["tool_calls"] = [_call(call) for call in calls]
    return Message.of(fields | {"role": fields["role"].lower()})


def _call(call: Any) -> Any:
    """OpenAI's API has the arguments as a string of JSON, and chat templates take an object."""
    if not isinstance(call, dict):
        raise UsageError(f"a tool call is an object with a name and arguments, not {call!r:.80}.")
    if call.get("function") is not None:
        return call | {"function": _call(call["function"])}
    if not isinstance(text := call.get("arguments"), str):
        return call
    if not isinstance(arguments := unpacked(text.strip() or "{}"), dict):
        raise UsageError(f"a tool call's arguments are not a JSON object: {text!r:.80}. Fix or drop the row.")
    return call | {"arguments": arguments}


def refuse_markup(prompt: Sequence[Message], tokens: Collection[str] = (), frame: Sequence[str] = ()) -> None:
    """Refuse text that has been through a chat template. Text that only mentions a special token passes.

    `tokens` are a model's own special ones, and `frame` is what its template puts before and after a user's text.
    """
    for text in (message.content.strip() for message in prompt if message.role == "user"):
        own = [token for token in tokens if token in text] if text.startswith(tuple(tokens)) else []
        marker = "|".join([_COMMON_MARKERS, *map(re.escape, own)])
        framed = bool(frame) and all(frame) and frame[0] in text and text.endswith(frame[1])
        turns = rf"(?:{marker})(?:system|user|assistant)(?:\n|{marker})"
        ending = rf".(?:{marker})\s*(?:assistant|model)?(?:\s*</?think>)*$"
        if framed or (re.match(marker, text) and re.search(f"{turns}|{ending}", text, re.DOTALL)):
            raise UsageError(
                f"the prompt already holds a chat template's markup ({text[:30]!r}), and would be wrapped in it again. "
                "Save the plain text or a list of messages, without apply_chat_template."
            )
