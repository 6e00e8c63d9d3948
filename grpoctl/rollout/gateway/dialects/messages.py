"""Anthropic's Messages."""

# ruff: noqa: RUF012  (Ruff cannot see that these are pydantic models.)

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from ....core.messages import PREFILL, Message
from ..request import ChatReply, ChatRequest, Delta, Exhausted, Refused, ToolCall
from .reading import STRICT, Base64, Body, Count, Fields, Json, Word, assistant, text_as, tool
from .writing import Dialect, Part, arguments, event, parts

SIGNATURE = "unsigned"
"""Of every thinking block. Some clients drop a block whose signature is empty."""

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}


class Block(Fields):
    harmless = ("cache_control", "signature", "parsed_output")
    neutral = {"citations": [[]], "caller": [{"type": "direct"}]}


class Text(Block):
    type: Literal["text"]
    text: str


class Source(Fields):
    type: Literal["base64"]
    data: Base64

    harmless = ("media_type",)


class Picture(Block):
    type: Literal["image"]
    source: Source


class Thought(Block):
    type: Literal["thinking"]
    thinking: str


class Call(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class Result(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[Text | Picture, Field(discriminator="type")]], text_as("text")] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def message(self) -> Message:
        said = _shown("tool", self.content)
        failed = self.is_error or self.status == "failed"
        unsaid = failed and not said.content.lower().startswith("error")  # Chat templates have no place for the flag.
        return replace(said, content="Error: " * unsaid + said.content, extra={"tool_call_id": self.tool_use_id})


class System(Fields):
    role: Literal["system"]
    content: Annotated[list[Text], text_as("text")]


class User(Fields):
    role: Literal["user"]
    content: Annotated[list[Annotated[Text | Picture | Result, Field(discriminator="type")]], text_as("text")]


class Assistant(Fields):
    role: Literal["assistant"]
    content: Annotated[list[Annotated[Text | Thought | Call, Field(discriminator="type")]], text_as("text")]


class Tool(Fields):
    type: Literal["custom"] = "custom"
    name: Word
    description: str = ""
    input_schema: Json

    harmless = ("cache_control", "eager_input_streaming")
    neutral = {"defer_loading": [False], "allowed_callers": [["direct"]], "input_examples": [[]]}
    unmet = STRICT


class Choice(Fields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "disabled", "adaptive"]

    harmless = ("display",)
    unmet = {"budget_tokens": "only `max_tokens` limits the thinking"}


class Output(Fields):
    effort: str | None = None


class Creation(Body):
    messages: Annotated[list[Annotated[System | User | Assistant, Field(discriminator="role")]], Field(min_length=1)]
    max_tokens: Count
    system: Annotated[list[Text], text_as("text")] = []
    tools: list[Tool] = []
    tool_choice: Choice = Choice()
    stop_sequences: list[Word] = []
    thinking: Thinking | None = None
    output_config: Output | None = None

    harmless = ("metadata", "service_tier", "speed", "cache_control", "diagnostics", "inference_geo")

    def request(self) -> ChatRequest:
        choice, thinking = self.tool_choice, Json()
        if self.thinking and self.thinking.type != "adaptive":
            thinking["enable_thinking"] = self.thinking.type == "enabled"
        if self.output_config and self.output_config.effort:
            thinking["reasoning_effort"] = self.output_config.effort
        system = [Message("system", text)] if (text := _joined(self.system)) else []
        return self._request(
            _with_prefill([*system, *_messages(self.messages)]),
            thinking,
            tools=[tool(each.name, each.description, each.input_schema) for each in self.tools],
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            forced_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            stop=tuple(self.stop_sequences),
            max_tokens=self.max_tokens,
        )


def _messages(turns: Sequence[System | User | Assistant]) -> Iterator[Message]:
    """One role's turns in a row are one turn, as they are to the service."""
    for role, run in itertools.groupby(turns, lambda turn: turn.role):
        blocks = [block for turn in run for block in turn.content]
        texts = [block for block in blocks if isinstance(block, Text)]
        if role == "assistant":
            thought = "".join(block.thinking for block in blocks if isinstance(block, Thought))
            calls = [ToolCall(block.id, block.name, block.input) for block in blocks if isinstance(block, Call)]
            yield assistant("".join(block.text for block in texts), thought, calls)
        else:
            results = [block.message() for block in blocks if isinstance(block, Result)]
            yield from results
            if (shown := [block for block in blocks if isinstance(block, Text | Picture)]) or not results:
                yield _shown(role, shown)


def _shown(role: str, blocks: Sequence[Text | Picture]) -> Message:
    parts = (block.text if isinstance(block, Text) else block.source.data for block in blocks)
    return Message.from_parts(role, parts, between="\n")


def _with_prefill(messages: list[Message]) -> list[Message]:
    *earlier, last = messages
    if last.role != "assistant":
        return messages
    if last.extra or not earlier:
        problem = "An assistant's turn that ends `messages` is the start of the reply: only text, after a prompt."
        raise Refused(problem, param="messages")
    return [*earlier, replace(last, extra={PREFILL: True})]


def _joined(texts: Sequence[Text]) -> str:
    return "\n".join(block.text for block in texts)


class Messages(Dialect[Creation]):
    path = "/v1/messages"
    reads = Creation

    @staticmethod
    def error(refused: Refused) -> Json:
        kind = ERROR_TYPES.get(refused.status, "api_error" if refused.status >= 500 else "invalid_request_error")
        overflow = "prompt is too long: " * isinstance(refused, Exhausted)  # Frameworks know it by these words.
        return {"type": "error", "error": {"type": kind, "message": f"{overflow}{refused}"}}

    @staticmethod
    def models(names: Sequence[str]) -> Json:
        shared = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
        data = [{"id": name, "display_name": name, **shared} for name in names]
        first, last = (names[0], names[-1]) if names else (None, None)
        return {"data": data, "has_more": False, "first_id": first, "last_id": last}

    def whole(self, reply: ChatReply) -> Json:
        return self._head() | {"content": list(map(_block, parts(reply))), **_stop(reply), "usage": _usage(reply)}

    def start(self, prompt_tokens: int) -> Iterator[str]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message: Json = self._head() | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield event({"type": "message_start", "message": message})

    def open(self, part: Part) -> Iterator[str]:
        block = _block(replace(part, text="") if isinstance(part, Delta) else replace(part, arguments={}))
        unsigned = {"signature": ""} if "signature" in block else {}
        yield event({"type": "content_block_start", "index": len(self.closed), "content_block": block | unsigned})

    def add(self, part: Part) -> Iterator[str]:
        if isinstance(part, ToolCall):
            yield self._delta(type="input_json_delta", partial_json=arguments(part))
        elif part.thinking:
            yield self._delta(type="thinking_delta", thinking=part.text)
        else:
            yield self._delta(type="text_delta", text=part.text)

    def close(self, part: Part) -> Iterator[str]:
        if isinstance(part, Delta) and part.thinking:
            yield self._delta(type="signature_delta", signature=SIGNATURE)
        yield event({"type": "content_block_stop", "index": len(self.closed)})

    def end(self, reply: ChatReply) -> Iterator[str]:
        yield event({"type": "message_delta", "delta": _stop(reply), "usage": _usage(reply)})
        yield event({"type": "message_stop"})

    def fail(self, refused: Refused) -> Iterator[str]:
        yield event(self.error(refused))

    def _head(self) -> Json:
        return {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.body.model}

    def _delta(self, **delta: str) -> str:
        return event({"type": "content_block_delta", "index": len(self.closed), "delta": delta})


def _block(part: Part) -> Json:
    if isinstance(part, ToolCall):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": dict(part.arguments)}
    if part.thinking:
        return {"type": "thinking", "thinking": part.text, "signature": SIGNATURE}
    return {"type": "text", "text": part.text}


def _stop(reply: ChatReply) -> Json:
    if reply.stop_string is not None and not reply.calls:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    reason = "max_tokens" if reply.cut_off else "tool_use" if reply.calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(reply: ChatReply) -> Json:
    return {"input_tokens": reply.prompt_tokens, "output_tokens": reply.reply_tokens}
