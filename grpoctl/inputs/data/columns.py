"""Taking a prompt out of a row: a column, a dotted name or a template, and what goes to the model beside it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from string import ascii_uppercase
from typing import Any

from ...core.errors import UsageError
from ...core.images import Image
from ...core.messages import Message, with_system
from ..text import LINE_BREAK
from .chats import chat_of, is_chat, refuse_markup, unpacked

PLACE = "<image>"
CHATS = ("messages", "conversations")
CHOICES = ("choices", "options")
SYSTEMS = ("system", "system_prompt")
_CARRIED: dict[str, tuple[type, str]] = {
    **dict.fromkeys(SYSTEMS, (str, "text")),
    "tools": (list, "a list of JSON schemas"),
    "chat_template_kwargs": (dict, "an object"),
}
# LaTeX, as in `\boxed{x}`, `x^{n}` and `\neq`, is matched only to be passed over.
_BRACES = re.compile(
    rf"(?P<newline>{LINE_BREAK})|"
    r"\{\{(?P<literal>[\w. ]+)\}\}|(?:\\[A-Za-z]{2,}|\^)(?:\{[^{}]*\})+|\{(?P<place>[^{}]+)\}"
)

Data = Mapping[str, Any]


@dataclass(frozen=True)
class Layout:
    """`prompt` has a column or a template; or several columns, where each row has one of them; or none.

    `carried` go to the model beside the prompt. `tests` hold a coding benchmark's tests.
    """

    columns: tuple[str, ...]
    prompt: tuple[str, ...] = ()
    template: bool = False
    answer: str | None = None
    carried: tuple[str, ...] = ()
    tests: tuple[str, ...] = ()

    @cached_property
    def shown(self) -> list[str]:
        """The columns that the prompt is made of."""
        if not self.template:
            return list(self.prompt)
        return list(dict.fromkeys(place for place in places_in(self.prompt[0]) if root_of(place, self.columns)))

    def unused(self) -> list[str]:
        used = {root_of(name, self.columns) for name in (*self.shown, self.answer or "", *self.carried, *self.tests)}
        return [column for column in self.columns if column not in used]

    def column_in(self, row: Data) -> str:
        return next((name for name in self.prompt if root_of(name, row)), self.prompt[0])

    def prompt_in(self, row: Data) -> str | list[Message]:
        value = self._filled(row) if self.template else cell(row, self.column_in(row))
        prompt = chat_of(value) if is_chat(value) or isinstance(value, dict) else as_text(value)
        messages = [Message("user", prompt)] if isinstance(prompt, str) else prompt
        if not any(message.content.strip() for message in messages):
            raise UsageError(f"the prompt is empty (in {' or '.join(self.shown)}). Fill it in or drop the row.")
        refuse_markup(messages)
        return prompt

    def carried_in(self, row: Data) -> dict[str, Any]:
        found = {name: _carried(row, name) for name in self.carried if cell(row, name) not in (None, "")}
        for name, value in found.items():
            if value is None:
                _, kind = _CARRIED[name]
                raise UsageError(f"{name} must be {kind}, not {cell(row, name)!r:.80}. Fix it, or rename the column.")
        return found

    def _filled(self, row: Data) -> str:
        def fill(match: re.Match[str]) -> str:
            if not (match["place"] and root_of(match["place"], self.columns)):
                return "\n" if match["newline"] else f"{{{match['literal']}}}" if match["literal"] else match[0]
            value = cell(row, match["place"])
            listed = value if isinstance(value, list) else [value]
            if (listed or match["place"] == "images") and all(isinstance(item, Image) for item in listed):
                return PLACE * len(listed)
            if isinstance(value, list) and any(isinstance(item, dict) and "role" in item for item in value):
                raise UsageError(f"{match['place']} is a chat, not text. Add to it with --system, or name its text.")
            return _lettered(unpacked(value)) if match["place"].lower() in CHOICES else as_text(value)

        if all(cell(row, name) in (None, "") for name in self.shown):
            return ""
        return _BRACES.sub(fill, self.prompt[0]).strip("\n")


def places_in(template: str) -> list[str]:
    return [match["place"] for match in _BRACES.finditer(template) if match["place"]]


def cell(row: Data, name: str) -> Any:
    """The value of a column, in any letter case. A dotted name reaches into objects and lists. None if it is absent."""
    if (key := root_of(name, row)) is None:
        return None
    value, rest = row[key], name[len(key) + 1 :]
    if not rest:
        return value
    inner = unpacked(value)
    inner = {str(index): item for index, item in enumerate(inner)} if isinstance(inner, list) else inner
    return cell(inner, rest) if isinstance(inner, dict) else None


def carried_by(row: Data) -> dict[str, Any]:
    """The row's system message, tools and template arguments."""
    present = {*map(str.lower, row)}
    return {name: value for name in _CARRIED if name in present and (value := _carried(row, name))}


def with_carried(prompt: Sequence[Message], carried: Data) -> list[Message]:
    """The prompt with a row's system message, tools and template arguments."""
    system = "\n\n".join(dict.fromkeys(filter(None, map(carried.get, SYSTEMS))))
    repeated = prompt[0].role == "system" and prompt[0].content == system
    first, *rest = with_system(prompt, None if repeated else system)
    extra = {key: value for key, value in carried.items() if key not in SYSTEMS and value}
    return [replace(first, extra={**first.extra, **extra}), *rest]


@contextmanager
def at(source: str) -> Iterator[None]:
    """Put a row's place before any complaint about it."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from error


def root_of(name: str, columns: Data | Sequence[str]) -> str | None:
    """The column that is `name`, or that a dotted `name` reaches into."""
    if name in columns:
        return name
    return max((key for key in columns if f"{name}.".lower().startswith(f"{key}.".lower())), key=len, default=None)


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _lettered(choices: Any) -> str:
    """One choice on each line, after its letter. ARC keeps the letters in `label`."""
    if isinstance(choices, dict) and choices.keys() == {"label", "text"}:
        choices = dict(zip(choices["label"], choices["text"], strict=False))
    elif isinstance(choices, list) and all(re.match(r"\(?[A-Za-z] ?[.):] ", as_text(choice)) for choice in choices):
        return "\n".join(choices)
    elif isinstance(choices, list) and len(choices) <= len(ascii_uppercase):
        choices = dict(zip(ascii_uppercase, choices, strict=False))
    if not isinstance(choices, dict):
        return as_text(choices)
    return "\n".join(f"{letter}. {as_text(choice)}" for letter, choice in choices.items())


def _carried(row: Data, name: str) -> Any:
    """None where the column holds something else than its name promises."""
    value = cell(row, name) if name in SYSTEMS else _unpadded(unpacked(cell(row, name)))
    schemas = not isinstance(value, list) or all(map(_is_schema, value))
    return value if isinstance(value, _CARRIED[name][0]) and schemas else None


def _is_schema(tool: Any) -> bool:
    return isinstance(tool, dict) and isinstance(function := tool.get("function", tool), dict) and "name" in function


def _unpadded(value: Any) -> Any:
    """Parquet gives each object the keys of all others, with None."""
    if isinstance(value, dict):
        return {key: _unpadded(item) for key, item in value.items() if item is not None}
    return [_unpadded(item) for item in value] if isinstance(value, list) else value
