"""`--data` for `sft` and `dpo`: a file's rows as chats or documents to learn from."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...core.episode import Episode
from ...core.errors import UsageError
from ...core.messages import PREFILL, Message, with_system
from ...core.progress import log
from ...core.settings import Settings
from ...inputs.data.chats import chat_of, is_chat, refuse_markup
from ...inputs.data.columns import Data, Layout, at, cell, with_carried
from ...inputs.data.image_rows import images_of, placed, read_with_images
from ...inputs.data.known_layouts import choose_layout
from .warm_start_tokens import Demonstration, transcript

# Training without these would quietly teach something else than the row means.
UNSUPPORTED_IN_REPLIES = ("function_call", "reasoning_content", "thinking")


def from_file(settings: Settings, kind: str) -> list[Demonstration]:
    chosen, path = settings.warm_start, settings.warm_start.data or ""
    rows = read_with_images(path, settings.data)
    layout = choose_layout(rows, path, chosen.prompt, chosen.answer, kind)
    demonstrations = []
    for row in rows:
        if str(cell(row.data, "split") or "train").strip().lower().startswith("train"):
            with at(row.source):
                demonstrations.append(
                    Demonstration(row.source, _sides(row.data, layout, kind, settings.rollout.system))
                )
    if not demonstrations:
        raise UsageError(f"No row of {path} has the split `train`. Rename that column to train on every row.")
    if settings.rollout.system and any(isinstance(example.sides[0], str) for example in demonstrations):
        log.warning("Text that is learnt whole, without a chat template, does not get --system.")
    if len(demonstrations) < len(rows):
        log.info(f"Left out {len(rows) - len(demonstrations)} rows whose split is not `train`.")
    return demonstrations


def _sides(row: Data, layout: Layout, kind: str, system: str | None) -> tuple[Episode, ...] | tuple[str, ...]:
    if str(cell(row, "label")).strip().lower() == "false":
        raise UsageError("its label is false, and unpaired preferences are not supported. Drop such rows.")
    sides, carried = _pair(row, layout) if kind == "dpo" else [_example(row, layout)], layout.carried_in(row)
    if chats := [side for side in sides if not isinstance(side, str)]:
        whole = [(placed([*prompt, *completion], images_of(row)), len(prompt)) for prompt, completion in chats]
        return tuple(_checked(chat[:length], chat[length:], carried, system) for chat, length in whole)
    if beside := [name for name, value in (carried | {"images": images_of(row)}).items() if value]:
        raise UsageError(
            f"this text is learnt without a chat template, so it has no place for the column {beside[0]}. "
            "Drop that, or name a prompt and a reply with --prompt and --answer."
        )
    return tuple(map(str, sides))


Side = str | tuple[list[Message], list[Message]]


def _example(row: Data, layout: Layout) -> Side:
    whole = cell(row, column := layout.column_in(row))
    if layout.answer and (cell(row, layout.answer) is not None or not layout.prompt[1:]):
        return _prompt(row, layout), _reply(row, layout.answer)
    if column.lower() == "text" and not is_chat(whole):
        return _document(whole)
    messages = _prompt(row, layout)
    first = next((place for place, message in enumerate(messages) if message.role == "assistant"), len(messages))
    return messages[:first], messages[first:]


def _pair(row: Data, layout: Layout) -> Sequence[Side]:
    columns = (layout.answer or "chosen", "rejected")
    chosen, rejected = (_reply(row, column) for column in columns)
    if not (layout.prompt or any(is_chat(cell(row, column)) for column in columns)):
        return [_document(cell(row, column)) for column in columns]
    if layout.prompt and all(side[0].role == "assistant" for side in (chosen, rejected)):
        return [(_prompt(row, layout), side) for side in (chosen, rejected)]
    shared = 0  # Each side is a whole chat, and the prompt is what they begin with.
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    return [(side[:shared], side[shared:]) for side in (chosen, rejected)]


def _prompt(row: Data, layout: Layout) -> list[Message]:
    """Plain text is a user's message, since the policy only ever plays through its chat template."""
    prompt = layout.prompt_in(row)
    return [Message("user", prompt)] if isinstance(prompt, str) else prompt


def _reply(row: Data, column: str) -> list[Message]:
    if (value := cell(row, column)) in (None, []):
        raise UsageError(f"there is no {column}. Fill it in or drop the row.")
    if is_chat(value) or isinstance(value, dict):
        return chat_of([value] if isinstance(value, dict) else value)
    return [Message("assistant", value if isinstance(value, str) else json.dumps(value))]


def _document(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"expected some text, not {value!r:.80}.")
    return value


def _checked(prompt: list[Message], completion: list[Message], carried: Data, system: str | None) -> Episode:
    replies = [message for message in completion if message.role == "assistant"]
    if not any(message.content.strip() for message in prompt):
        raise UsageError("the prompt is empty, or the two sides do not share it. Fill it in or drop the row.")
    if unsupported := [key for reply in replies for key in UNSUPPORTED_IN_REPLIES if reply.extra.get(key)]:
        raise UsageError(f"a reply has {unsupported[0]}. Write that into its content, as the model should say it.")
    if not replies:
        raise UsageError("there is no assistant's reply to learn from. Add one, or name its column with --answer.")
    if prompt[-1].role == completion[0].role == "assistant" and not prompt[-1].extra.get(PREFILL):
        raise UsageError(
            'the prompt ends with an assistant message, and the reply would be a second one. Give it "prefill": true '
            "to have the reply continue it, or remove it."
        )
    if not carried.get("tools") and any(reply.extra.get("tool_calls") for reply in replies):
        raise UsageError("a reply has tool_calls, but the row has no tools. Give their schemas in a column `tools`.")
    refuse_markup(prompt)
    return transcript(with_system(with_carried(prompt, carried), system), list(map(_spelt, completion)))


def _spelt(message: Message) -> Message:
    """A reply's calls in the plain format, which is later respelt as the model writes them."""
    if not (calls := message.extra.get("tool_calls")):
        return message
    functions = [call.get("function") or call for call in calls]
    plain = [{"name": function.get("name"), "arguments": function.get("arguments") or {}} for function in functions]
    tagged = [f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in plain]
    return replace(message, content="\n".join(filter(None, [message.content, *tagged])), extra={})
