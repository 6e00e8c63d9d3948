"""Episodes as the report's browser shows them, each cut down to a bounded size."""

import difflib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ..core.episode import Episode
from ..core.messages import Message
from .diagnosis import tampering_flags

Shown = dict[str, Any]
T = TypeVar("T")

TEXT = 6000
"""The most characters of one message or note."""
EPISODE = 24_000
"""The most characters of one episode's messages, and again of its notes and of its tokens."""
PIECES = 60
_PATCH = re.compile(
    r"^(?:diff --git .*\n(?:(?:index|new file|deleted file|old mode|new mode|similarity|rename) .*\n)*)?"
    r"--- .*\n\+\+\+ .*\n(?:@@ .*(?:\n|\Z)(?:[ +\\].*(?:\n|\Z)|-(?!-- .*\n\+\+\+ ).*(?:\n|\Z)|\n(?=[ +-]))*)+",
    re.MULTILINE,
)
_EDIT = re.compile(r"<parameter=old_str>(.*?)</parameter>\s*<parameter=new_str>(.*?)</parameter>", re.DOTALL)


def shown_group(episodes: Sequence[Episode], advantages: Mapping[int, float]) -> Shown:
    """A group for the browser, with the prompt once if its members share it. `advantages` are by sample."""
    first = episodes[0]
    prompt = max((episode.messages[: episode.prompt_messages] for episode in episodes), key=len)
    if any(episode.messages and episode.messages[: len(prompt)] != prompt for episode in episodes):
        prompt = ()
    return {
        "step": first.step,
        "split": first.split,
        "task": first.task.id,
        "scenario": first.task.scenario,
        "prompt": _messages(prompt),
        "members": [_member(episode, len(prompt), advantages.get(episode.sample)) for episode in episodes],
    }


def shown_tokens(spans: Sequence[Mapping[str, Any]]) -> list[Shown]:
    kept = _ends(spans, lambda count: {"text": f"\n[{count} spans left out]\n", "trained": False})
    limit = _limit([span["text"] for span in kept])
    return [{"text": clip(span["text"], limit), "trained": span["trained"]} for span in kept]


def clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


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


def _member(episode: Episode, shared: int, advantage: float | None) -> Shown:
    notes = {"error": episode.error} if episode.error else {}
    notes |= {clip(str(key), 80): _text(value) for key, value in list(episode.info.items())[:PIECES]}
    limit = _limit(list(notes.values()))
    return {
        "sample": episode.sample,
        "outcome": episode.outcome,
        "graded": episode.graded,
        "reward": _finite(episode.reward) if episode.graded else None,
        "success": episode.success if episode.graded else None,
        "advantage": advantage,
        "teacher": episode.teacher,
        "flagged": bool(tampering_flags(episode.info)),
        "reply_tokens": episode.reply_tokens,
        "parts": [[clip(name, 80), _finite(value)] for name, value in list(episode.parts.items())[:PIECES]],
        "messages": _messages(episode.messages[shared:]),
        "notes": [{"role": name, "blocks": blocks(clip(text, limit))} for name, text in notes.items()],
        "tokens": None,
    }


def _messages(messages: Sequence[Message]) -> list[Shown]:
    kept = _ends(messages, lambda count: Message("…", f"[{count} messages left out]"))
    texts = ["\n".join(filter(None, [m.content, _text(dict(m.extra)) if m.extra else ""])) for m in kept]
    limit = _limit(texts)
    return [{"role": clip(m.role, 80), "blocks": blocks(clip(t, limit))} for m, t in zip(kept, texts, strict=True)]


def _ends(pieces: Sequence[T], gap: Callable[[int], T]) -> Sequence[T]:
    if len(pieces) <= PIECES:
        return pieces
    return [*pieces[: PIECES // 2], gap(len(pieces) - PIECES), *pieces[-PIECES // 2 :]]


def _limit(texts: Sequence[str]) -> int:
    """The longest that each text may be, for all to fit: short ones leave their room to long ones."""
    room = EPISODE
    for place, length in enumerate(sorted(min(TEXT, len(text)) for text in texts)):
        if length * (len(texts) - place) > room:
            return room // (len(texts) - place)
        room -= length
    return TEXT


def _text(value: object) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
