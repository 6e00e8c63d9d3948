"""What every dialect's request becomes, what answers it, and who gives that answer."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ...core.messages import Message


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class ChatRequest:
    """A request for one reply.

    `messages` have the roles system, user, assistant and tool. An assistant's `content` is what it said outside its
    thinking, and its `extra` may have `reasoning_content`, and `tool_calls` as chat templates take them, each
    `{"id", "type": "function", "function": {"name", "arguments"}}` with the arguments as a dict. A tool's result has
    `tool_call_id`. A last message marked `PREFILL` is the start of the reply. `tools` are in Chat Completions' form.

    `sampling` holds those of `temperature`, `top_p`, `top_k`, `min_p` and `seed` that the client gave.
    `retry` says that the client's SDK marked this as a further try of a request.
    """

    messages: Sequence[Message]
    model: str = ""
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    parallel_tool_calls: bool = True
    stop: Sequence[str] = ()
    max_tokens: int | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    stream: bool = False
    retry: bool = False


@dataclass(frozen=True)
class Delta:
    """The next piece of a reply's thinking or of its text. Tool calls come only with the whole reply."""

    text: str
    thinking: bool = False


@dataclass(frozen=True)
class ChatReply:
    """A whole reply. `stop_string` is the one that ended it, and `cut_off` says that it ran out of tokens."""

    text: str
    thought: str = ""
    calls: Sequence[ToolCall] = ()
    stop_string: str | None = None
    cut_off: bool = False
    prompt_tokens: int = 0
    reply_tokens: int = 0


class Refused(Exception):
    """A request that is not answered. The client gets the message in its dialect's error body."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param


class Exhausted(Refused):
    """The context or the turns have run out. Each dialect says so as its own service does."""


Responder = Callable[[ChatRequest], AsyncGenerator[Delta | ChatReply, None]]
"""Yields any deltas, and then the reply, whose thought and text begin with them. It may raise `Refused` first.

The server asks it for one more item once the reply has been sent, and closes it if the client has gone.
So one that runs past its last `yield` knows that the reply was delivered.
"""

Authorise = Callable[[str | None], Responder]
"""Gives the responder for an API key, or raises `Refused` with status 401."""
