"""What the dialects share in reading a request: each field is used, known to be harmless, or refused by name."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails, from_json

from ....core.images import BadImage, checked, from_data_url
from ....core.messages import Message
from ..request import ChatRequest, Refused, ToolCall

Json = dict[str, Any]

STRICT = {"strict": "a tool's schema is shown to the model, but its calls are not held to it"}


class Fields(BaseModel):
    """An object in a request. A null is a field left out, and a field that is not declared is refused, but for these:

    - `harmless` fields have no bearing on the reply;
    - `neutral` ones are taken at the listed values, which ask for nothing;
    - `unmet` ones are wishes that frameworks send unasked. They are taken, and a notice says what happens instead.
    """

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    harmless: ClassVar[Sequence[str]] = ()
    neutral: ClassVar[Mapping[str, Sequence[object]]] = {}
    unmet: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        for name, value in given.items():
            if value is None or name in cls.harmless or value in cls.neutral.get(name, ()):
                continue
            if name not in cls.unmet:
                kept[name] = value
            elif value and info.context is not None:
                info.context.add(f"A request sets `{name}`, which has no effect here: {cls.unmet[name]}.")
        return kept


def text_as(kind: str) -> BeforeValidator:
    """Read a string where a list of parts may stand as one part of that kind."""
    return BeforeValidator(lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given)


def _arguments(given: object) -> object:
    try:
        return from_json(given.strip() or "{}") if isinstance(given, str) else given
    except ValueError as error:
        raise ValueError(f"it must hold a JSON object ({error})") from error


def _image(url: str) -> str:
    """A client sends an image's bytes. It can have no URL fetched, and no file of this machine read."""
    try:
        return checked(from_data_url(url))
    except BadImage as error:
        raise ValueError(f"the image {error}" + ", and no URL is fetched" * (not url.startswith("data:"))) from None


Arguments = Annotated[Json, BeforeValidator(_arguments)]
DataUrl = Annotated[str, AfterValidator(_image)]
Base64 = Annotated[str, AfterValidator(lambda data: _image(f"data:image;base64,{data}"))]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Word = Annotated[str, Field(min_length=1)]


class Body(Fields):
    """A whole request. Every dialect takes these fields, which are vLLM's where its own service has none."""

    model: str = ""
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    seed: int | None = None
    chat_template_kwargs: Json = {}

    @classmethod
    def read(cls, data: bytes, notices: set[str]) -> Self:
        """Parse a request's bytes, adding to `notices`, or raise `Refused`."""
        try:
            given = from_json(data)  # Unlike json.loads, it refuses half a surrogate pair and limits nesting.
        except ValueError as error:
            raise Refused(f"The body is not valid JSON: {error}.") from error
        if not isinstance(given, dict):
            raise Refused("The body must be a JSON object.")
        try:
            return cls.model_validate(given, context=notices)
        except ValidationError as error:
            raise _refusal(error.errors(), given) from error

    def request(self) -> ChatRequest:
        raise NotImplementedError

    def _request(self, messages: Sequence[Message], thinking: Json, **fields: Any) -> ChatRequest:
        """Add the shared fields to a dialect's own, and check that they agree."""
        request = ChatRequest(
            _with_tool_names(messages),
            self.model,
            sampling=self.model_dump(include={"temperature", "top_p", "top_k", "min_p", "seed"}, exclude_none=True),
            template_arguments=thinking | self.chat_template_kwargs,
            stream=self.stream,
            **fields,
        )
        names = [tool["function"]["name"] for tool in request.tools]
        if request.tool_choice == "required" and not names:
            raise Refused("`tool_choice` asks for a call, but the request has no `tools`.", param="tool_choice")
        if request.forced_tool not in (None, *names):
            raise Refused(f"`tool_choice` names {request.forced_tool!r}, which is not in `tools`.", param="tool_choice")
        return request


def assistant(text: str, thought: str = "", calls: Iterable[ToolCall] = ()) -> Message:
    listed = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in calls
    ]
    extra = {"reasoning_content": thought, "tool_calls": listed}
    return Message("assistant", text, {key: value for key, value in extra.items() if value})


def tool(name: str, description: str, parameters: Json) -> Json:
    """A tool as chat templates take it. Some of them fail on one that lacks a description or properties."""
    schema = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def _with_tool_names(messages: Sequence[Message]) -> list[Message]:
    """Give each result the name of the tool that was called, which some templates show and few clients send."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.extra.get("tool_calls", ())}
        name = names.get(message.extra.get("tool_call_id", ""))
        named.append(replace(message, extra={"name": name, **message.extra}) if name else message)
    return named


def _refusal(errors: list[ErrorDetails], body: Json) -> Refused:
    """Word the fault that says most: an unknown kind of object, which explains its others, or else the deepest."""
    error = max(errors, key=lambda e: (e["loc"][-1] == "type" and e["type"] != "missing", len(e["loc"])))
    param, value = _place(error, body), error["input"]
    context = error.get("ctx", {})
    if error["type"] == "union_tag_invalid":
        key = context["discriminator"].strip("'")
        param, value = f"{param}.{key}", value[key]
    shown = f"{json.dumps(value):.80}"
    match error["type"]:
        case "missing":
            problem = "is required"
        case "extra_forbidden":
            problem = f"is not supported at the value {shown}. Leave it out"
        case "literal_error" | "union_tag_invalid":
            problem = f"is {shown}, which is not supported. Use {context.get('expected') or context['expected_tags']}"
        case "model_type" | "model_attributes_type":
            problem = f"must be an object, not {shown}"
        case _:
            problem = f"is not valid: {context.get('error') or error['msg']}"
    return Refused(f"`{param}` {problem}.", param=param)


def _place(error: ErrorDetails, body: Json) -> str:
    """An error's path in the body, such as `messages[0].content`, without pydantic's names for a union's members."""
    path = ""
    at: Any = body
    for number, step in enumerate(error["loc"], start=1):
        last = number == len(error["loc"])
        is_tag = isinstance(at, dict) and step == at.get("type") and isinstance(at.get(step), str) and not last
        if isinstance(at, list) and isinstance(step, int):
            path, at = f"{path}[{step}]", at[step]
        elif isinstance(at, dict) and step in at and not is_tag:
            path, at = f"{path}.{step}", at[step]
        elif last and error["type"] == "missing":
            path += f".{step}"
    return path.removeprefix(".")
