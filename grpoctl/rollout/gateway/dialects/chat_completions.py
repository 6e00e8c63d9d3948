"""OpenAI's Chat Completions."""

# ruff: noqa: RUF012  (Ruff cannot see that these are pydantic models.)

from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ....core.messages import Message
from ..request import ChatReply, ChatRequest, Delta, Refused, ToolCall
from .openai import BOOKKEEPING, CACHE_MARKS, DETAIL, STORE, VERBOSITY, Choice, Function, OpenAI, PlainText, thinking
from .reading import Arguments, Body, Count, DataUrl, Fields, Json, Word, assistant, text_as
from .writing import Part, arguments, event


class Text(Fields):
    type: Literal["text"]
    text: str

    harmless = (*CACHE_MARKS, "annotations")


class ImageUrl(Fields):
    url: DataUrl

    neutral = {"detail": ["auto"]}
    unmet = DETAIL


class Picture(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl

    harmless = CACHE_MARKS


Shown = Annotated[list[Annotated[Text | Picture, Field(discriminator="type")]], text_as("text")]


class Said(Fields):
    name: str = ""

    harmless: ClassVar[Sequence[str]] = CACHE_MARKS

    def _extra(self) -> Json:
        return {"name": self.name} if self.name else {}

    def _message(self, role: str, content: Sequence[Text | Picture], **extra: str) -> Message:
        parts = (part.text if isinstance(part, Text) else part.image_url.url for part in content)
        return Message.from_parts(role, parts, extra | self._extra(), between="\n")


class System(Said):
    role: Literal["system", "developer"]
    content: Annotated[list[Text], text_as("text")]

    def message(self) -> Message:
        return self._message("system", self.content)


class User(Said):
    role: Literal["user"]
    content: Shown

    def message(self) -> Message:
        return self._message("user", self.content)


class Result(Said):
    role: Literal["tool"]
    content: Shown
    tool_call_id: str

    def message(self) -> Message:
        return self._message("tool", self.content, tool_call_id=self.tool_call_id)


class Called(Fields):
    name: str
    arguments: Arguments = {}

    harmless = ("parsed_arguments",)


class Call(Fields):
    id: str
    type: Literal["function"] = "function"
    function: Called

    harmless = ("index", "provider_specific_fields")


class Assistant(Said):
    role: Literal["assistant"]
    content: Annotated[list[Text], text_as("text")] = []
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[Call] = []

    harmless = (*CACHE_MARKS, "annotations", "parsed", "provider_specific_fields")  # Clients add these to a reply.
    neutral = {"refusal": [""], "images": [[]], "thinking_blocks": [[]]}

    def message(self) -> Message:
        calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        said = assistant("".join(part.text for part in self.content), self.reasoning_content or self.reasoning, calls)
        return Message("assistant", said.content, {**said.extra, **self._extra()})


class Tool(Fields):
    type: Literal["function"]
    function: Function

    harmless = CACHE_MARKS


class StreamOptions(Fields):
    include_usage: bool = False

    harmless = ("include_obfuscation",)


Turn = Annotated[System | User | Assistant | Result, Field(discriminator="role")]


class Completion(Body):
    messages: Annotated[list[Turn], Field(min_length=1)]
    tools: list[Tool] = []
    tool_choice: Choice | Tool = "auto"
    parallel_tool_calls: bool = True
    stop: Annotated[list[Word], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = []
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    reasoning_effort: str | None = None
    response_format: PlainText | None = None
    stream_options: StreamOptions | None = None

    harmless = (*BOOKKEEPING, "prediction")
    neutral = {
        "n": [1],
        "logprobs": [False],
        "top_logprobs": [0],
        "logit_bias": [{}],
        "frequency_penalty": [0],
        "presence_penalty": [0],
        "repetition_penalty": [1],
        "modalities": [["text"]],
        "verbosity": ["medium"],
    }
    unmet = STORE | VERBOSITY

    def request(self) -> ChatRequest:
        choice = self.tool_choice
        return self._request(
            [said.message() for said in self.messages],
            thinking(self.reasoning_effort),
            tools=[tool.function.tool() for tool in self.tools],
            tool_choice="required" if isinstance(choice, Tool) else choice,
            forced_tool=choice.function.name if isinstance(choice, Tool) else None,
            parallel_tool_calls=self.parallel_tool_calls,
            stop=tuple(self.stop),
            max_tokens=min(filter(None, [self.max_tokens, self.max_completion_tokens]), default=None),
        )


class ChatCompletions(OpenAI[Completion]):
    path = "/v1/chat/completions"
    reads = Completion

    def whole(self, reply: ChatReply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else ""), "refusal": None}
        if reply.thought:
            message["reasoning_content"] = reply.thought
        if reply.calls:
            message["tool_calls"] = [_call(call) for call in reply.calls]
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
        return self._head("chat.completion") | {"choices": [choice], "usage": _usage(reply)}

    def start(self, prompt_tokens: int) -> Iterator[str]:
        yield self._chunk({"role": "assistant", "content": ""})

    def add(self, part: Part) -> Iterator[str]:
        if isinstance(part, Delta):
            yield self._chunk({"reasoning_content" if part.thinking else "content": part.text})
        else:
            index = sum(isinstance(earlier, ToolCall) for earlier in self.closed)
            yield self._chunk({"tool_calls": [{"index": index, **_call(part)}]})

    def end(self, reply: ChatReply) -> Iterator[str]:
        yield self._chunk({}, _finish_reason(reply))
        if self.body.stream_options and self.body.stream_options.include_usage:
            yield event(self._head("chat.completion.chunk") | {"choices": [], "usage": _usage(reply)})
        yield "data: [DONE]\n\n"

    def fail(self, refused: Refused) -> Iterator[str]:
        yield event(self.error(refused))

    def _head(self, kind: str) -> Json:
        return {"id": f"chatcmpl-{self.id}", "object": kind, "created": self.created, "model": self.body.model}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return event(self._head("chat.completion.chunk") | {"choices": [choice]})


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments(call)}}


def _finish_reason(reply: ChatReply) -> str:
    return "length" if reply.cut_off else "tool_calls" if reply.calls else "stop"


def _usage(reply: ChatReply) -> Json:
    total = reply.prompt_tokens + reply.reply_tokens
    return {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.reply_tokens, "total_tokens": total}
