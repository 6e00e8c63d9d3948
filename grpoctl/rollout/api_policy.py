"""A model behind an endpoint as a policy. It gives text and no tokens, so its episodes are like a script's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.env import Env
from ..core.errors import UsageError
from ..core.messages import IMAGE_PLACE, PREFILL, PROMPT_KEYS, TEMPLATE_ARGS, Message, unmarked
from ..core.parts import for_openai
from ..core.settings import RolloutSettings
from .endpoint import ContextOverflow, Endpoint
from .players import Reply
from .tools import read_plain, tools_of

NO_PREFILL = "An openai: endpoint cannot continue a reply, so it takes no prefill."


class ApiPolicy:
    """Asks an endpoint for each reply. A `teacher` is sent no template arguments, which are for the learner's model."""

    def __init__(
        self, endpoint: Endpoint, settings: RolloutSettings, temperature: float, teacher: bool = False
    ) -> None:
        self._endpoint, self._teacher, self._arguments = endpoint, teacher, settings.chat_template_kwargs
        self._sampling = {
            "temperature": temperature,
            "top_p": settings.top_p,
            "max_completion_tokens": settings.max_new_tokens,
            "stop": settings.stop or None,
            # OpenAI itself has neither of these fields, nor template arguments.
            "top_k": settings.top_k or None,
            "min_p": settings.min_p or None,
        }

    def __call__(self, env: Env, messages: Sequence[Message]) -> Reply | None:
        if messages[-1].extra.get(PREFILL):
            raise UsageError(f"{NO_PREFILL} End each prompt with a user's message, or play it with --model.")
        tools = list(tools_of(messages))
        arguments = {} if self._teacher else {**self._arguments, **(messages[0].extra.get(TEMPLATE_ARGS) or {})}
        fields = {"tools": tools or None, TEMPLATE_ARGS: arguments or None, **self._sampling}
        try:
            choice = self._endpoint.chat(_conversation(messages, bool(tools)), **fields)
        except ContextOverflow:
            return None
        message = choice["message"]
        parts = [message.get("content") or "", *map(_written, message.get("tool_calls") or [])]
        return Reply("\n".join(filter(None, parts)), cut_off=choice.get("finish_reason") == "length")


def _written(call: Mapping[str, Any]) -> str:
    """A tool call in the plain format. Arguments that are not JSON stay so, and fail as the policy's mistake."""
    function = call["function"]
    arguments = function.get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return f'<tool_call>{{"name": {json.dumps(function["name"])}, "arguments": {text}}}</tool_call>'


def _conversation(messages: Sequence[Message], tools: bool) -> list[dict[str, Any]]:
    """The messages for the API, where calls and results must pair up by id. What does not pair goes as text."""
    sent: list[dict[str, Any]] = []
    unanswered: list[str] = []
    held: list[str] = []  # Only a user's message takes images, so the others' follow in one.
    for place, message in enumerate(messages):
        entry = unmarked(message.to_dict(), *PROMPT_KEYS, "images")
        if message.images and message.role == "user":
            entry["content"] = for_openai(message.parts)
        elif message.images:
            held += message.images
            message = Message(message.role, message.content.replace(IMAGE_PLACE, "[image, below]"))
            entry["content"] = message.content
        if message.role == "assistant" and tools:
            parsed = read_plain(message.content)
            calls = [call["function"] for call in parsed.extra["tool_calls"]]
            if calls and [later.role for later in messages[place + 1 :][: len(calls)]] == ["tool"] * len(calls):
                unanswered = [f"call{place:03}{index:02}" for index in range(len(calls))]
                entry["content"] = parsed.content or None
                entry["tool_calls"] = [
                    {"id": id_, "type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}
                    for id_, call in zip(unanswered, calls, strict=True)
                ]
        elif message.role == "tool" and unanswered:
            entry = {"role": "tool", "content": message.content, "tool_call_id": unanswered.pop(0)}
        elif message.role == "tool" and "tool_call_id" not in entry:
            entry = {"role": "user", "content": f"Result: {message.content}"}
        sent.append(entry)
        if held and [later.role for later in messages[place + 1 : place + 2]] != ["tool"]:
            sent.append({"role": "user", "content": for_openai(held)})
            held = []
    return sent
