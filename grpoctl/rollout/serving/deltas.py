"""Sending a reply while it is sampled. Only what no later token can take back goes out."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

from ...core.messages import Message
from ...core.thinking import END_THINK, THINK
from ..gateway.request import ChatReply, Delta
from ..samplers.sampler import cut_at

HALF_A_CHARACTER = "\ufffd"


def call_marks(opening: str) -> list[str]:
    """What may begin the markup of a model whose calls have this `opening`: its first tag, or a control token."""
    return [*re.findall(r"<[^>]*>|\[[^\]]*]|\S|$", opening)[:1], "<|"]


@dataclass
class Stream:
    """One reply, of which the client has `thought` and `text` so far.

    The reply begins with `prefill`. The client does not get back its own, `given`.
    """

    prefill: str = ""
    given: str = ""
    stop: Sequence[str] = ()
    call_marks: Sequence[str] = ()
    thought: str = ""
    text: str = ""

    def more(self, so_far: Message) -> Iterator[Delta]:
        """What an unfinished reply adds. Space at the end waits, since a call or a thought after it would drop it."""
        sampled = _before_any(so_far.content.removeprefix(self.prefill).rstrip(HALF_A_CHARACTER), self.stop)
        settled = replace(so_far, content=_without_a_start(self.prefill + sampled, (THINK, END_THINK)))
        begun = replace(so_far, content=self.given)
        thought = settled.thought[len(begun.thought) :]
        text = _before_any(settled.text[len(begun.text) :], self.call_marks).rstrip()
        if thought != self.thought and thought.startswith(self.thought) and not self.text:
            yield Delta(thought.removeprefix(self.thought), thinking=True)
            self.thought = thought
        if text != self.text and text.startswith(self.text):
            yield Delta(text.removeprefix(self.text))
            self.text = text

    def completed(self, reply: ChatReply) -> ChatReply:
        """The whole reply, made to begin with what was sent in the rare case that it reads otherwise by its end."""
        text = self.text.lstrip()
        if not reply.text.lstrip().startswith(text) and text in reply.thought:  # A closing tag that nothing opened.
            rest = reply.thought.rpartition(text)[2] if self.thought else reply.thought.removeprefix(text)
            return replace(reply, thought=self.thought, text=f"{self.text}{rest}\n{reply.text}".rstrip())
        return replace(reply, thought=_after(self.thought, reply.thought), text=_after(self.text, reply.text))


def _before_any(text: str, strings: Sequence[str]) -> str:
    return min(cut_at(text, strings), _without_a_start(text, strings), key=len)


def _without_a_start(text: str, strings: Sequence[str]) -> str:
    """The text without an end that more text could make one of `strings`."""
    places = range(max(len(text) - max(map(len, strings), default=0) + 1, 0), len(text))
    return text[: next((at for at in places if any(_begins(text[at:], string) for string in strings)), None)]


def _begins(part: str, whole: str) -> bool:
    return whole.startswith(part) and part != whole


def _after(sent: str, whole: str) -> str:
    if whole.startswith(sent):
        return whole
    return sent + whole.lstrip()[len(commonprefix([sent.lstrip(), whole.lstrip()])) :]  # noqa: RUF071
