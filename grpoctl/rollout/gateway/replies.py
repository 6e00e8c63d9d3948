"""From a placed request to the tokens to sample from, and from what was sampled, or scripted, to the client's reply."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ...core.episode import Turn
from ...core.errors import UsageError
from ...core.messages import PREFILL, Message, split_prefill, tagged
from ...core.seeds import content_id
from ..players import Model, Reply
from ..samplers.sampler import Request, cut_at
from ..tools import after_opening, read_plain, without_calls
from .history import Exchange, Question
from .request import ChatReply, ChatRequest, Exhausted, Refused, ToolCall

if TYPE_CHECKING:
    from ..chat import Chat, Cue


class Draft:
    """A reply to be sampled: give `sampling` to the model's sampler, and call `finish` when that is done with it.

    The context is the earlier exchange's, as it was sampled, and then the new messages' tokens. It may raise `Refused`.
    """

    def __init__(self, model: Model, question: Question, seed: int, stream: object) -> None:
        self._chat, self._question = model.chat, question
        request, limit = question.request, model.chat.max_context
        before = question.earlier.context() if question.earlier else []
        try:
            self.cue = replace(_cue(model.chat, question, before), stop=tuple(request.stop))
        except UsageError as error:
            raise Refused(str(error), param="messages") from error
        context = (*before, *self.cue.ids)
        if len(context) >= limit:
            raise Exhausted(f"The messages take {len(context)} tokens or more, and the context holds {limit}.")
        room = min(model.max_new_tokens, request.max_tokens or limit, limit - len(context))
        decoding = replace(model.decoding, stop=model.chat.stopping(request.stop)) if request.stop else model.decoding
        self.sampling = Request(stream, context, room, seed, decoding)

    def finish(self) -> Exchange:
        chat, question, sampled = self._chat, self._question, self.sampling
        said, tools = chat.reply(self.cue, sampled.ids), question.request.tools
        parsed = chat.parsed(self.cue, sampled.ids, tools) if tools else None
        turn = Turn(tuple(self.cue.ids), tuple(sampled.ids), tuple(sampled.logprobs), question.earlier is None)
        reply = Reply(said.content, turn, not sampled.stopped, parsed, said.extra)
        stop = sampled.decoding.stop
        stop_string = _first_in(stop.decode(sampled.ids), stop.strings) if stop else None
        answer = replace(_for_client(question, reply, sampled.seed), stop_string=stop_string)
        answer = replace(answer, prompt_tokens=len(sampled.context), reply_tokens=len(sampled.ids))
        return Exchange(question.earlier, question.shown, reply.message, answer, turn, self.cue)


def scripted(question: Question, reply: Reply, seed: int, stop: Sequence[str] = ()) -> Exchange:
    """The exchange in which a policy without tokens gave `reply`. It may go on from a prefill, or write it all."""
    written, stop = reply.text.removeprefix(question.prefill), [*stop, *question.request.stop]
    text = question.prefill + cut_at(written, stop)
    reply = replace(reply, text=text, parsed=read_plain(text) if question.request.tools else None)
    answer = replace(_for_client(question, reply, seed), stop_string=_first_in(written, stop))
    return Exchange(question.earlier, question.shown, reply.message, answer)


def _cue(chat: "Chat", question: Question, before: Sequence[int]) -> "Cue":
    """The tokens that a request adds. A forced call is a prefill, so its opening is context."""
    request, earlier = question.request, question.earlier
    ask = partial(chat.continuation, before, last=earlier.cue) if earlier else partial(chat.opening)
    if not (request.forced_tool or request.tool_choice == "required"):
        return ask(question.shown)
    names = _names(request)
    shown, prefill = split_prefill(question.shown)
    opening = chat.call_opening(request.forced_tool or (names[0] if len(names) == 1 else None))
    forced = after_opening(prefill + opening, ask(shown, prefill=False).text)
    return ask([*shown, Message("assistant", forced, {PREFILL: True})])


def _for_client(question: Question, reply: Reply, seed: int) -> ChatReply:
    """Set thinking and calls apart, and leave out the client's own prefill. Calls that cannot be made stay text."""
    request, said = question.request, reply.message
    calls = [call["function"] for call in reply.parsed.extra["tool_calls"]] if reply.parsed else []
    if request.tool_choice == "none" or not all(_well_formed(call, request) for call in calls):
        calls = []
    text = without_calls(reply.parsed.text) if calls and reply.parsed else said.text
    if request.forced_tool or not request.parallel_tool_calls:
        calls = calls[:1]
    begun = Message("assistant", tagged(replace(said, content=question.prefill)))
    return ChatReply(
        text.removeprefix(begun.text),
        said.thought.removeprefix(begun.thought),
        [ToolCall(f"call_{content_id(seed, at, c)}", c["name"], c["arguments"]) for at, c in enumerate(calls)],
        cut_off=reply.cut_off,
    )


def _well_formed(call: Mapping[str, Any], request: ChatRequest) -> bool:
    """Whether it names a tool on offer, with an object of arguments that JSON can carry."""
    try:
        json.dumps(call, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        return False
    return call.get("name") in _names(request) and isinstance(call.get("arguments"), dict)


def _names(request: ChatRequest) -> list[str]:
    return [tool["function"]["name"] for tool in request.tools]


def _first_in(text: str, strings: Sequence[str]) -> str | None:
    return min((string for string in strings if string in text), key=text.index, default=None)
