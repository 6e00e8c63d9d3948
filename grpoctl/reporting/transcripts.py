"""Episodes as the page shows them: whole, or cut down to a bounded size for a report."""

import difflib
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..core.episode import Episode
from ..core.messages import IMAGE_PLACE, Message
from .page import Shown

T = TypeVar("T")

EXCERPT = 160
_PATCH = re.compile(
    r"^(?:diff --git .*\n(?:(?:index|new file|deleted file|old mode|new mode|similarity|rename) .*\n)*)?"
    r"--- .*\n\+\+\+ .*\n(?:@@ .*(?:\n|\Z)(?:[ +\\].*(?:\n|\Z)|-(?!-- .*\n\+\+\+ ).*(?:\n|\Z)|\n(?=[ +-]))*)+",
    re.MULTILINE,
)
_EDIT = re.compile(r"<parameter=old_str>(.*?)</parameter>\s*<parameter=new_str>(.*?)</parameter>", re.DOTALL)


@dataclass(frozen=True)
class Limits:
    """The most characters of one `text`, and of an `episode`'s messages, notes or tokens; and the most `pieces`."""

    text: int
    episode: int
    pieces: int


WHOLE = Limits(sys.maxsize, sys.maxsize, sys.maxsize)


def shown_group(episodes: Sequence[Episode], advantages: Mapping[int, float], limits: Limits) -> Shown:
    """A group's `members`, and their `prompt` once if they share it. `advantages` are by sample."""
    prompt = max((episode.messages[: episode.prompt_messages] for episode in episodes), key=len)
    if any(episode.messages and episode.messages[: len(prompt)] != prompt for episode in episodes):
        prompt = ()
    return {
        "prompt": _messages(prompt, limits),
        "members": [_member(episode, len(prompt), advantages.get(episode.sample), limits) for episode in episodes],
    }


def shown_tokens(spans: Sequence[Mapping[str, Any]], limits: Limits) -> list[Shown]:
    kept = _ends(spans, limits, lambda count: {"text": f"\n[{count} spans left out]\n", "trained": False})
    limit = _limit([span["text"] for span in kept], limits)
    pieces = (piece for span in kept for piece in clipped([{**span, "kind": "text"}], limit))
    return [{"text": piece["text"], "sampled": piece.get("trained", False)} for piece in pieces]


def excerpt(episode: Episode) -> str:
    """What the prompt last asks, on one line."""
    asked = [message.content for message in episode.messages[: episode.prompt_messages] if message.role == "user"]
    text = " ".join("".join(asked[-1:]).replace(IMAGE_PLACE, " [image] ").split())
    return text if len(text) <= EXCERPT else f"{text[: EXCERPT // 2]} … {text[-EXCERPT // 2 :]}"


def blocks(text: str) -> list[Shown]:
    """Split a text into `text` and `diff` blocks. Each replacement by an editor then adds an `edit` block."""
    found: list[Shown] = []
    at = 0
    for patch in _PATCH.finditer(text):
        found += [{"kind": "text", "text": text[at : patch.start()]}, {"kind": "diff", "text": patch[0]}]
        at = patch.end()
    found.append({"kind": "text", "text": text[at:]})
    found += [{"kind": "edit", "text": _edit(*edit.groups())} for edit in _EDIT.finditer(text)]
    return [block for block in found if block["text"]]


def _edit(old: str, new: str) -> str:
    return "\n".join(list(difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm=""))[3:])


def clipped(whole: Sequence[Shown], limit: int) -> list[Shown]:
    """Blocks without their middle. They are cut after they were found, as the end of a patch does not look like one."""
    size = sum(len(block["text"]) for block in whole)
    if size <= limit:
        return list(whole)
    head, tail = list(_within(whole, 0, limit // 2)), list(_within(whole, size - limit // 2, size))
    missing = size - sum(len(block["text"]) for block in (*head, *tail))
    return [*head, {"kind": "gap", "text": f"[{missing:,} characters left out]"}, *tail]


def _within(whole: Sequence[Shown], start: int, end: int) -> Iterator[Shown]:
    at = 0
    for block in whole:
        text = block["text"][max(0, start - at) : max(0, end - at)]
        if block["kind"] != "text" and start > at:
            text = text.partition("\n")[2]  # A line of a patch needs its first character.
        if text:
            yield {**block, "text": text}
        at += len(block["text"])


def _member(episode: Episode, shared: int, advantage: float | None, limits: Limits) -> Shown:
    notes = {"error": episode.error} if episode.error else {}
    notes |= {str(key)[: limits.text]: _text(value) for key, value in list(episode.info.items())[: limits.pieces]}
    limit = _limit(list(notes.values()), limits)
    return {
        "sample": episode.sample,
        "outcome": episode.outcome,
        "graded": episode.graded,
        "advantage": advantage,
        "reply_tokens": episode.reply_tokens,
        "parts": [[name[: limits.text], value] for name, value in list(episode.parts.items())[: limits.pieces]],
        "messages": _messages(episode.messages[shared:], limits),
        "notes": [{"role": name, "blocks": clipped(blocks(text), limit)} for name, text in notes.items()],
    }


def _messages(messages: Sequence[Message], limits: Limits) -> list[Shown]:
    kept = _ends(messages, limits, lambda count: Message("…", f"[{count} messages left out]"))
    texts = ["\n".join(filter(None, [m.content, _text(dict(m.extra)) if m.extra else ""])) for m in kept]
    limit = _limit(texts, limits)
    return [
        {"role": message.role[:limit], "blocks": clipped(blocks(text), limit), "images": list(message.images)}
        for message, text in zip(kept, texts, strict=True)
    ]


def _ends(pieces: Sequence[T], limits: Limits, gap: Callable[[int], T]) -> Sequence[T]:
    if len(pieces) <= (most := limits.pieces):
        return pieces
    return [*pieces[: most // 2], gap(len(pieces) - most), *pieces[-most // 2 :]]


def _limit(texts: Sequence[str], limits: Limits) -> int:
    """The longest that each text may be, for all to fit: short ones leave their room to long ones."""
    room = limits.episode
    for place, length in enumerate(sorted(min(limits.text, len(text)) for text in texts)):
        if length * (len(texts) - place) > room:
            return room // (len(texts) - place)
        room -= length
    return limits.text


def _text(value: object) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
