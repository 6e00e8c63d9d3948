"""What the dialects share in writing a reply: it is a row of parts, each opened, added to and closed in a stream."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, Generic, TypeVar

from ..request import ChatReply, Delta, Refused, ToolCall
from .reading import Body, Json

Part = Delta | ToolCall
"""Thinking, text or a call."""

B = TypeVar("B", bound=Body)


class Dialect(ABC, Generic[B]):
    """One exchange in one API: the request's body, and the reply to it, whole or as server-sent events."""

    path: ClassVar[str]
    reads: ClassVar[type[Body]]

    def __init__(self, body: B) -> None:
        self.body, self.id, self.created = body, uuid.uuid4().hex, int(time.time())
        self.closed: list[Part] = []
        self._open: list[Delta] = []

    @staticmethod
    @abstractmethod
    def error(refused: Refused) -> Json:
        """The body of an HTTP error."""

    @staticmethod
    @abstractmethod
    def models(names: Sequence[str]) -> Json:
        """The body of `/v1/models`, with the entries under `data`."""

    @abstractmethod
    def whole(self, reply: ChatReply) -> Json:
        """The body of a reply that is not streamed."""

    @abstractmethod
    def start(self, prompt_tokens: int) -> Iterator[str]:
        """The first events. `prompt_tokens` is 0 while it is not known."""

    def open(self, part: Part) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def add(self, part: Part) -> Iterator[str]: ...

    def close(self, part: Part) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def end(self, reply: ChatReply) -> Iterator[str]: ...

    @abstractmethod
    def fail(self, refused: Refused) -> Iterator[str]:
        """The last events of a stream that cannot go on."""

    def events(self, item: Delta | ChatReply) -> Iterator[str]:
        """The events for a responder's next item."""
        if isinstance(item, Delta):
            yield from self._write([item] if item.text else [])
            return
        thought, text = self._unsent(item.thought, thinking=True), self._unsent(item.text, thinking=False)
        rest = parts(replace(item, thought=thought, text=text))
        yield from self._write(part for part in rest if part != Delta("") or not item.text)
        yield from self._close()
        yield from self.end(item)

    def _write(self, pieces: Iterable[Part]) -> Iterator[str]:
        for piece in pieces:
            if not (self._open and isinstance(piece, Delta) and piece.thinking == self._open[0].thinking):
                yield from self._close()
                yield from self.open(piece)
            yield from self.add(piece)
            if isinstance(piece, Delta):
                self._open.append(piece)
            else:
                yield from self.close(piece)
                self.closed.append(piece)

    def _close(self) -> Iterator[str]:
        if self._open:
            part = Delta("".join(piece.text for piece in self._open), self._open[0].thinking)
            yield from self.close(part)
            self.closed.append(part)
            self._open = []

    def _unsent(self, whole: str, thinking: bool) -> str:
        pieces = (*self.closed, *self._open)
        sent = "".join(piece.text for piece in pieces if isinstance(piece, Delta) and piece.thinking == thinking)
        if not whole.startswith(sent):
            raise RuntimeError("a reply does not begin with what was streamed of it")
        return whole[len(sent) :]


def parts(reply: ChatReply) -> list[Part]:
    """A reply's parts. One with no calls has a text even if that is empty, since agents read it without looking."""
    thought = [Delta(reply.thought, thinking=True)] if reply.thought else []
    text = [Delta(reply.text)] if reply.text or not reply.calls else []
    return [*thought, *text, *reply.calls]


def arguments(call: ToolCall) -> str:
    return json.dumps(dict(call.arguments), ensure_ascii=False)


def event(data: Json) -> str:
    """A server-sent event, named for its type if it has one."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"
