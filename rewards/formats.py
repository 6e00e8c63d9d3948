"""Rewards for the form of a reply."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

import jsonschema
import referencing
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from grpoctl import Message

from .rule import OPTIONS, Reply, Rule, holds_within, strict_json

SECONDS = 1.0

_ANSWER_TAG = re.compile(r"(</?answer>)")


@dataclass(frozen=True, config=OPTIONS)
class Regex(Rule):
    pattern: str
    mode: Literal["search", "fullmatch"] = "search"
    ignore_case: bool = False

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise ValueError(f"the pattern is no regular expression: {error}") from error

    def score(self, reply: Reply) -> float:
        find = getattr(re.compile(self.pattern, re.DOTALL | (re.IGNORECASE if self.ignore_case else 0)), self.mode)
        return float(holds_within(SECONDS, lambda: find(reply.message.content.strip())))


@dataclass(frozen=True, config=OPTIONS)
class JsonSchema(Rule):
    schema: dict[str, Any] | str | None = None
    allow_fence: bool = True

    def __post_init__(self) -> None:
        if self.schema is not None:
            _validator(self.schema)

    @property
    def checked_columns(self) -> list[str]:
        return ["schema"] if self.schema is None else []

    def check_row(self, row: Mapping[str, Any]) -> None:
        if row.get("schema") is not None:
            _validator(row["schema"])

    def score(self, reply: Reply) -> float:
        schemas = (self.schema, reply.row.get("schema"), {"type": "object", "minProperties": 1})
        validator = _validator(next(schema for schema in schemas if schema is not None))
        text = reply.message.text.strip()
        if self.allow_fence and text.startswith("```") and text.endswith("```"):
            text = text[3:-3].removeprefix("json")
        try:
            value = strict_json(text)
        except ValueError:
            return 0.0
        return float(holds_within(SECONDS, lambda: validator.is_valid(value)))


@dataclass(frozen=True, config=OPTIONS)
class ThinkFormat(Rule):
    answer_tags: bool = True
    prefilled: bool = False

    def score(self, reply: Reply) -> float:
        message = reply.message
        if self.prefilled and not message.thinks_first:
            message = Message("assistant", message.content, {"in_thought": True})
        pieces = _ANSWER_TAG.split(message.text)
        shape = [piece if index % 2 else "text" for index, piece in enumerate(pieces) if piece.strip()]
        answer = ["<answer>", "text", "</answer>"] if self.answer_tags else ["text"]
        return float(message.thinks_first and shape == answer and not _ANSWER_TAG.search(message.thought))


@dataclass(frozen=True, config=OPTIONS)
class ToolCall(Rule):
    max_calls: PositiveInt = 1

    @property
    def checked_columns(self) -> list[str]:
        return ["tools"]

    def check_row(self, row: Mapping[str, Any]) -> None:
        try:
            _tools(row.get("tools"))
        except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"the tools {row['tools']!r:.60} are not a list of schemas with names") from error

    def score(self, reply: Reply) -> float:
        tools = _tools(reply.row.get("tools"))
        text = reply.message.text.strip()
        calls = [piece.partition("</tool_call>") for piece in text.split("<tool_call>")[1:]]
        if not (1 <= len(calls) == text.count("</tool_call>") <= self.max_calls):
            return 0.0
        return float(all(closed and _well_formed(body, tools) for body, closed, _ in calls))


def _tools(column: Any) -> dict[str, Any]:
    """Each tool's validator by its name, from schemas with or without OpenAI's `function` wrapper."""
    tools = [tool.get("function", tool) for tool in (json.loads(column) if isinstance(column, str) else column) or []]
    return {tool["name"]: _validator(tool.get("parameters") or {}) for tool in tools}


def _well_formed(body: str, tools: dict[str, Any]) -> bool:
    try:
        call = strict_json(body)
    except ValueError:
        return False
    match call:
        case {"name": str(name), "arguments": dict(arguments)} if name.strip():
            return not tools or (name in tools and holds_within(SECONDS, lambda: tools[name].is_valid(arguments)))
    return False


def _validator(schema: dict[str, Any] | str) -> Any:
    try:
        loaded = json.loads(schema) if isinstance(schema, str) else schema
        kind = jsonschema.validators.validator_for(loaded if isinstance(loaded, dict) else {})
        kind.check_schema(loaded)
    except ValueError as error:
        raise ValueError(f"the schema must be JSON itself, not {schema!r:.60}") from error
    except jsonschema.SchemaError as error:
        raise ValueError(f"the schema is not a JSON Schema: {error.message}") from error
    return kind(loaded, registry=referencing.Registry())  # An empty registry: a `$ref` downloads nothing.
