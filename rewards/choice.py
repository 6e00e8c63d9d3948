"""A reward for the letter of a multiple-choice question."""

import re
from typing import Any, ClassVar

from pydantic.dataclasses import dataclass

from .marks import boxes, last_label, tags
from .matching import Matching
from .notation import MAX_CHARACTERS, unstyled
from .prose import OR, sentences, without_reason
from .rule import OPTIONS

_NAME = r"\b(?i:option|choice|letter) "
_FIRST = re.compile(
    rf"""(?:{_NAME})?(?:
        [(\[]([a-zA-Z])[)\]] | ([a-zA-Z])(?:\)|[.:]?$) | ([A-Z])(?=[.:,;]\ |\ [-(\u2013\u2014]|\ is\b)
    )""",
    re.VERBOSE,
)
_MARKED = re.compile(rf"(?<!\w)\(([A-Z])\)|(?<![\w(])([A-Z])\)|{_NAME}([A-Z])\b|\b(?:is|be|choose|pick):? ([A-Z])\.?$")
_ALTERNATIVE = re.compile(rf"(?i:\b{OR}[ ,]*)+(?:{_NAME}|it is )?\(?(?!I \w|A [a-z])([A-Z])\b")
_LETTERS = re.compile(r"(?:\W*\b(?:[a-zA-Z]|and|or)\b)+\W*")
_DENIAL = re.compile(r"\b(?:not|cannot|wrong|incorrect|false|eliminate|rule out)\b|n't", re.IGNORECASE)


@dataclass(frozen=True, config=OPTIONS)
class Choice(Matching):
    expects: ClassVar[str] = "one option's letter, such as B"

    def read(self, reference: Any) -> str | None:
        letters = chosen(reference.strip()) if isinstance(reference, str) else set()
        return (letters.pop() or None) if len(letters) == 1 else None

    def matches(self, text: str, reference: str) -> bool:
        return chosen(text) == {reference}


def chosen(text: str) -> set[str]:
    """Every letter that a reply gives as its answer, in capitals. A mark that holds none gives the empty one."""
    text = re.sub(r"^(\W{0,4}[A-Z])\.(?=\W{0,2} )", r"\1)", text, flags=re.MULTILINE)  # Not the end of a sentence.
    return {letter.upper() for part in tags(text) or [text] for letter in _letters(part) or [""]}


def _letters(text: str) -> list[str]:
    if found := boxes(text):
        last = found[-1]
        after = _ALTERNATIVE.match(_plain(last.after).lstrip(" .,("))
        before = re.search(rf"\b([A-Z])\W* (?i:{OR}[ ,]*)+$", _plain(last.before))
        beside = [match[1] for match in (before, after) if match]
        return [letter for box in found for letter in _stated(_plain(box.content)) or [""]] + beside
    if label := last_label(text):
        first, *rest = [*map(_plain, sentences(label.after)[:2])] or [""]
        hedge = re.findall(rf"\b([A-Z])\W* (?i:{OR}(?: the)?)$", _plain(label.before[-80:]))
        if letters := _stated(without_reason(first)):
            return letters + hedge + [letter for line in rest if not _DENIAL.search(line) for letter in _leading(line)]
        return [] if label.final else _unmarked(label.after)
    return _unmarked(text)


def _unmarked(text: str) -> list[str]:
    """The last sentence that names an option. Where that is one of a list of options, all of them."""
    lines = [line for line in map(_plain, sentences(text)) if _stated(line)]
    if not lines or lines[-1].startswith("A:"):  # That is short for "Answer:".
        return []
    if _DENIAL.search(without_reason(lines[-1])) and not re.match(r"\(?[a-zA-Z][).:] ", lines[-1]):
        return []
    listed = [letter for line in lines if not _DENIAL.search(line) for letter in _leading(line)]
    return _stated(without_reason(lines[-1])) + (listed if _leading(lines[-1]) else [])


def _stated(sentence: str) -> list[str]:
    """An option's own text may hold letters, as in "D) Both A and B", so only those marked as options count."""
    if _LETTERS.fullmatch(sentence):
        return re.findall(r"\b[a-zA-Z]\b", sentence)
    first = _leading(sentence)
    if not first and re.match(r"(?i:not|neither)\b", sentence):
        return []
    marked = ["".join(groups) for groups in _MARKED.findall(sentence)]
    if offered := _ALTERNATIVE.findall(sentence):
        offered += re.findall(rf"\b([A-Z])\W* (?i:{OR})", sentence)
    return first + marked + offered


def _leading(sentence: str) -> list[str]:
    return ["".join(found.groups(""))] if (found := _FIRST.match(sentence)) else []


def _plain(text: str) -> str:
    return re.sub(r"\\[()\[\]]|[*$`\"{}]", "", unstyled(text[:MAX_CHARACTERS])).strip().removeprefix("- ")
