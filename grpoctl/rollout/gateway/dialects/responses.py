"""OpenAI's Responses, without the state that the service keeps: each request brings its whole conversation."""

# ruff: noqa: RUF012  (Ruff cannot see that these are pydantic models.)

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ....core.messages import Message
from ..request import ChatReply, ChatRequest, Delta, Refused, ToolCall
from .openai import BOOKKEEPING, CACHE_MARKS, DETAIL, STORE, VERBOSITY, Choice, Function, OpenAI, PlainText, thinking
from .reading import Arguments, Body, Count, DataUrl, Fields, Json, assistant, text_as
from .writing import Part, arguments, event, parts


class Text(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str

    harmless = (*CACHE_MARKS, "annotations", "logprobs", "parsed")


class Picture(Fields):
    type: Literal["input_image"]
    image_url: DataUrl

    harmless = CACHE_MARKS
    neutral = {"detail": ["auto"]}
    unmet = DETAIL


Shown = Annotated[list[Annotated[Text | Picture, Field(discriminator="type")]], text_as("input_text")]


class Item(Fields):
    harmless = ("id", "status", "phase", "parsed_arguments")
    neutral = {"caller": [{"type": "direct"}], "async": [False], "encrypted_content": [""]}


class Said(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Shown

    @model_validator(mode="after")
    def _only_users_show_images(self) -> Self:
        if self.role != "user" and any(isinstance(part, Picture) for part in self.content):
            raise ValueError("only a user's message or a tool's output can hold an image")
        return self


class Thought(Item):
    type: Literal["reasoning"]
    content: list[Text] = []
    summary: list[Text] = []


class Call(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Arguments


class Result(Item):
    type: Literal["function_call_output"]
    call_id: str
    name: str = ""
    output: Shown


def _items(given: object) -> object:
    """Spell out the short forms: a string is a user's message, and an item with no type is a message."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


Input = Annotated[Said | Thought | Call | Result, Field(discriminator="type")]


class Tool(Function):
    type: Literal["function"]

    neutral = {"defer_loading": [False], "async": [False], "allowed_callers": [["direct"]]}


class Reasoning(Fields):
    effort: str | None = None

    harmless = ("summary", "generate_summary")  # The thinking comes whole.
    neutral = {"context": ["auto"], "mode": ["standard"]}


class TextOptions(Fields):
    format: PlainText | None = None

    neutral = {"verbosity": ["medium"]}
    unmet = VERBOSITY


class Creation(Body):
    input: Annotated[list[Input], Field(min_length=1), BeforeValidator(_items)]
    instructions: str | None = None
    tools: list[Tool] = []
    tool_choice: Choice | Tool = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Count | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    include: list[
        Literal["reasoning.encrypted_content"]
    ] = []  # It asks for thinking that can be sent back, as ours can.
    metadata: dict[str, str] = {}

    # `max_tool_calls` counts only the calls of hosted tools.
    harmless = (*(name for name in BOOKKEEPING if name != "metadata"), "stream_options", "max_tool_calls")
    neutral = {"background": [False], "truncation": ["disabled"], "top_logprobs": [0], "context_management": [[]]}
    unmet = STORE

    def request(self) -> ChatRequest:
        choice = self.tool_choice
        system = [Message("system", self.instructions)] if self.instructions else []
        return self._request(
            [*system, *_messages(self.input)],
            thinking(self.reasoning.effort if self.reasoning else None),
            tools=[tool.tool() for tool in self.tools],
            tool_choice="required" if isinstance(choice, Tool) else choice,
            forced_tool=choice.name if isinstance(choice, Tool) else None,
            parallel_tool_calls=self.parallel_tool_calls,
            max_tokens=self.max_output_tokens,
        )


def _messages(items: Sequence[Input]) -> Iterator[Message]:
    for by_model, run in itertools.groupby(items, _by_model):
        if by_model:
            yield from (assistant(turn.text, turn.thought, turn.calls) for turn in _turns(list(run)))
            continue
        for item in run:
            if isinstance(item, Said):
                yield _shown("user" if item.role == "user" else "system", item.content)
            elif isinstance(item, Result):
                name = {"name": item.name} if item.name else {}
                yield _shown("tool", item.output, tool_call_id=item.call_id, **name)


def _shown(role: str, content: Sequence[Text | Picture], **extra: str) -> Message:
    parts = (part.text if isinstance(part, Text) else part.image_url for part in content)
    return Message.from_parts(role, parts, extra, between="\n")


def _by_model(item: Input) -> bool:
    return isinstance(item, Thought | Call) or (isinstance(item, Said) and item.role == "assistant")


def _turns(items: Sequence[Input]) -> Iterator[ChatReply]:
    """Gather the model's items into replies, each with at most one thought, which comes first, and one text."""
    turn = ChatReply("")
    for item in items:
        if (isinstance(item, Thought) and turn != ChatReply("")) or (isinstance(item, Said) and turn.text):
            yield turn
            turn = ChatReply("")
        if isinstance(item, Thought):
            turn = replace(turn, thought=_joined(item.content, "") or _joined(item.summary, "\n"))
        elif isinstance(item, Said):
            turn = replace(turn, text=_joined(item.content, ""))
        elif isinstance(item, Call):
            turn = replace(turn, calls=[*turn.calls, ToolCall(item.call_id, item.name, item.arguments)])
    yield turn


def _joined(texts: Sequence[Text | Picture], between: str) -> str:
    return between.join(part.text for part in texts if isinstance(part, Text))


class Responses(OpenAI[Creation]):
    path = "/v1/responses"
    reads = Creation

    _sent = 0

    def whole(self, reply: ChatReply) -> Json:
        return self._finished(reply, parts(reply))

    def start(self, prompt_tokens: int) -> Iterator[str]:
        yield self._event("response.created", response=self._response("in_progress", []))
        yield self._event("response.in_progress", response=self._response("in_progress", []))

    def open(self, part: Part) -> Iterator[str]:
        empty: Json = {"content": []} if isinstance(part, Delta) else {"arguments": ""}
        item = self._item(part, len(self.closed)) | empty | {"status": "in_progress"}
        yield self._event("response.output_item.added", output_index=len(self.closed), item=item)
        if isinstance(part, Delta):
            yield self._within(part, "content_part.added", part=_content(replace(part, text="")))

    def add(self, part: Part) -> Iterator[str]:
        if isinstance(part, ToolCall):
            yield self._within(part, "function_call_arguments.delta", delta=arguments(part))
        elif part.thinking:
            yield self._within(part, "reasoning_text.delta", delta=part.text)
        else:
            yield self._within(part, "output_text.delta", delta=part.text, logprobs=[])

    def close(self, part: Part) -> Iterator[str]:
        if isinstance(part, ToolCall):
            yield self._within(part, "function_call_arguments.done", name=part.name, arguments=arguments(part))
        elif part.thinking:
            yield self._within(part, "reasoning_text.done", text=part.text)
        else:
            yield self._within(part, "output_text.done", text=part.text, logprobs=[])
        if isinstance(part, Delta):
            yield self._within(part, "content_part.done", part=_content(part))
        index = len(self.closed)
        yield self._event("response.output_item.done", output_index=index, item=self._item(part, index))

    def end(self, reply: ChatReply) -> Iterator[str]:
        response = self._finished(reply, self.closed)
        yield self._event(f"response.{response['status']}", response=response)

    def fail(self, refused: Refused) -> Iterator[str]:
        error = self.error(refused)["error"]
        # The specification has these fields at the top, and the SDK raises only if they are under `error`.
        yield self._event("error", code=error["code"], message=error["message"], param=error["param"], error=error)
        failed = self._response("failed", self.closed) | {"error": {"code": "server_error", "message": str(refused)}}
        yield self._event("response.failed", response=failed)

    def _finished(self, reply: ChatReply, output: Sequence[Part]) -> Json:
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.reply_tokens,
        }
        details = {"reason": "max_output_tokens"} if reply.cut_off else None
        response = self._response("incomplete" if reply.cut_off else "completed", output)
        return response | {"usage": usage, "incomplete_details": details}

    def _response(self, status: str, output: Sequence[Part]) -> Json:
        body, choice = self.body, self.body.tool_choice
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [self._item(part, index) for index, part in enumerate(output)],
            "tools": [tool.model_dump() | {"strict": False} for tool in body.tools],
            "tool_choice": {"type": "function", "name": choice.name} if isinstance(choice, Tool) else choice,
            "temperature": None,  # A run samples with its own settings, whatever was asked.
            "top_p": None,
            "store": False,
            **body.model_dump(
                include={"model", "instructions", "metadata", "parallel_tool_calls", "max_output_tokens"}
            ),
        }

    def _item(self, part: Part, index: int) -> Json:
        item = {"id": self._item_id(part, index), "status": "completed"}
        if isinstance(part, ToolCall):
            return item | {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": arguments(part)}
        kind: Json = {"type": "reasoning", "summary": []} if part.thinking else {"type": "message", "role": "assistant"}
        return item | kind | {"content": [_content(part)]}

    def _item_id(self, part: Part, index: int) -> str:
        kind = "fc" if isinstance(part, ToolCall) else "rs" if part.thinking else "msg"
        return f"{kind}_{self.id}{index}"

    def _within(self, of: Part, kind: str, **fields: Any) -> str:
        """An event about the open item."""
        index = len(self.closed)
        place = {"content_index": 0} if isinstance(of, Delta) else {}
        return self._event(f"response.{kind}", item_id=self._item_id(of, index), output_index=index, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        self._sent += 1
        return event({"type": kind, "sequence_number": self._sent - 1, **fields})


def _content(part: Delta) -> Json:
    if part.thinking:
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
