"""Finding the earlier reply that a request goes on from.

Messages are matched by their meaning, since clients drop fields, reorder keys, respace arguments and renumber calls.
"""

import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, takewhile
from typing import TYPE_CHECKING, Any

from ...core.episode import Turn
from ...core.messages import PREFILL, QUOTED, TEMPLATE_ARGS, Message, split_prefill, with_system
from ...core.seeds import content_id
from ..tools import with_tools, write_plain
from .request import ChatReply, ChatRequest

if TYPE_CHECKING:
    from ..chat import Cue


@dataclass(frozen=True, eq=False)
class Exchange:
    """A reply, and the messages `shown` since the `earlier` one. With none, they open a context.

    `message` is the reply as an episode stores it, and `reply` as the client gets it. A script's has no tokens.
    """

    earlier: "Exchange | None"
    shown: tuple[Message, ...]
    message: Message
    reply: ChatReply
    turn: Turn | None = None
    cue: "Cue | None" = None

    def lineage(self) -> list["Exchange"]:
        """The exchanges of its context, from the first to this one."""
        found = [self]
        while earlier := found[-1].earlier:
            found.append(earlier)
        return found[::-1]

    def context(self) -> list[int]:
        turns = (exchange.turn for exchange in self.lineage() if exchange.turn)
        return [token for turn in turns for token in turn.prompt_ids + turn.reply_ids]

    def conversation(self) -> list[Message]:
        """The messages of its context, with the replies as quotations."""
        return [
            message
            for exchange in self.lineage()
            for message in (*split_prefill(exchange.shown)[0], quoted(exchange.message))
        ]


@dataclass(frozen=True, eq=False)
class Question:
    """A request, as the messages that it adds to an `earlier` exchange. `meaning` names all its messages and tools."""

    request: ChatRequest
    earlier: Exchange | None
    shown: tuple[Message, ...]
    meaning: str

    @property
    def prefill(self) -> str:
        return split_prefill(self.shown)[1]

    @property
    def key(self) -> str:
        """The same for requests that ask for the same."""
        asked = self.request
        choice = asked.tool_choice, asked.forced_tool, asked.parallel_tool_calls
        return content_id(self.meaning, self.prefill, choice, sorted(asked.stop), asked.max_tokens)


class History:
    """The replies given so far, or the `limit` that were used last. `system` goes before every conversation."""

    def __init__(self, system: str | None = None, limit: int | None = None) -> None:
        self._system, self._limit = system, limit
        self._meanings: OrderedDict[Exchange, set[str]] = OrderedDict()
        self._by_meaning: dict[str, list[Exchange]] = {}

    def place(self, request: ChatRequest) -> Question:
        """Set a request after the last of its messages that is a known reply to all those before it."""
        messages, prefill = split_prefill(request.messages)
        messages = _results_in_order(messages)
        start = content_id(sorted(map(content_id, request.tools)), request.template_arguments)
        meanings = list(accumulate(messages, _followed_by, initial=start))
        known = next((end for end in range(len(messages), 0, -1) if meanings[end] in self._by_meaning), 0)
        shown = [*map(_stored, messages[known:]), *([Message("assistant", prefill, {PREFILL: True})] * bool(prefill))]
        if not known:
            return Question(request, None, self._opening(shown, request), meanings[-1])
        latest_first = reversed(self._by_meaning[meanings[known]])
        earlier = max(latest_first, key=lambda exchange: _likeness(exchange.reply, messages[known - 1]))
        self._meanings.move_to_end(earlier)
        return Question(request, earlier, tuple(shown), meanings[-1])

    def add(self, question: Question, exchange: Exchange) -> None:
        """Remember a reply. Some clients put back the stop string that was cut from it."""
        if exchange in self._meanings:
            return
        reply = exchange.reply
        calls = {"tool_calls": [{"function": vars(call)} for call in reply.calls]}
        texts = (question.prefill + reply.text + ending for ending in ("", reply.stop_string or ""))
        self._meanings[exchange] = {_followed_by(question.meaning, Message("assistant", t, calls)) for t in texts}
        for meaning in self._meanings[exchange]:
            self._by_meaning.setdefault(meaning, []).append(exchange)
        if self._limit is not None and len(self._meanings) > self._limit:
            oldest, meanings = self._meanings.popitem(last=False)
            for meaning in meanings:
                self._by_meaning[meaning].remove(oldest)
                if not self._by_meaning[meaning]:
                    del self._by_meaning[meaning]

    def _opening(self, messages: Sequence[Message], request: ChatRequest) -> tuple[Message, ...]:
        """A whole prompt, with one system message at most before the rest, and its tools and template arguments."""
        systems = [message.content for message in takewhile(lambda message: message.role == "system", messages)]
        joined = [Message("system", "\n\n".join(systems))] * bool(systems) + list(messages[len(systems) :])
        first, *rest = with_tools(with_system(joined, self._system), request.tools)
        arguments = {TEMPLATE_ARGS: dict(request.template_arguments)} if request.template_arguments else {}
        return replace(first, extra={**first.extra, **arguments}), *rest


def quoted(message: Message) -> Message:
    return replace(message, extra={**message.extra, QUOTED: True})


def _calls(message: Message) -> Sequence[Mapping[str, Any]]:
    return message.extra.get("tool_calls") or ()


def _followed_by(meaning: str, message: Message) -> str:
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in _calls(message)]
    if calls:  # JavaScript gives 2.0 back as 2.
        calls = json.loads(json.dumps(calls), parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x)
    return content_id(meaning, message.role, message.content.strip(), calls, *message.images)


def _likeness(reply: ChatReply, message: Message) -> tuple[bool, bool]:
    """Tells apart replies that say the same to the same messages, by what the client has kept of them."""
    same_ids = [call.id for call in reply.calls] == [call.get("id") for call in _calls(message)]
    return same_ids, reply.thought == str(message.extra.get("reasoning_content") or "").strip()


def _results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Put tools' results in the order of their calls, with the tools' names. Few templates show a call's id."""
    ordered: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        if role != "tool" or not ordered:
            ordered += run
            continue
        calls = {
            call.get("id"): (at, {"name": call["function"]["name"]}) for at, call in enumerate(_calls(ordered[-1]))
        }
        placed = [(*calls.get(message.extra.get("tool_call_id"), (len(calls), {})), message) for message in run]
        ordered += [replace(m, extra={**m.extra, **name}) for _, name, m in sorted(placed, key=lambda item: item[0])]
    return ordered


def _stored(message: Message) -> Message:
    """A client's message as an episode holds it: without ids, and with any calls in the plain format."""
    extra = {key: value for key, value in message.extra.items() if key not in ("tool_calls", "tool_call_id")}
    if message.role != "assistant":
        return replace(message, extra=extra)
    content = "\n".join(filter(None, [message.content, *map(write_plain, _calls(message))]))
    return quoted(Message("assistant", content, extra))
