"""A reward for the letter of a multiple-choice question."""

import itertools
import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any, ClassVar, Literal

from pydantic.dataclasses import dataclass

from .marks import WRONG, boxes, last_label
from .matching import Matching
from .notation import MAX_CHARACTERS, unstyled
from .prose import OR, sentences, without_reason
from .retractions import NOT, denies, standing
from .rule import OPTIONS

_LISTS = ("choices", "options")
_NAME = r"\b(?i:option|choice|letter)[ ]"
_HEAD = re.compile(
    rf"""(?:{_NAME})?(?:
        [(\[]([a-zA-Z])[)\]] | ([a-zA-Z])(?:\)|[.:]?$) | ([A-Z])(?=[.:,;]\ |\ [-(\u2013\u2014])
    )(?!\ is\b)""",
    re.VERBOSE,
)
_REJECTED = re.compile(rf"^\W{{0,5}}(?:{_NAME})?[A-Z][).:](?:(?!\b[A-Z]\b|other).)*{WRONG}.*", re.MULTILINE)
_MARKED = re.compile(rf"(?<!\w)\(([A-Z])\)|(?<![\w(])([A-Z])\)|{_NAME}([A-Z])\b")
_LETTER = rf"(?:{_NAME})?\(?([A-Z])(?:\)|(?=[.,:!]|[ ][-(]|$))"
_BEST = r"(?:correct|right|best|answer)\b"
_PICKED = re.compile(
    rf"""(?: \b(?:I|[wW]e)\b[\w'\ ]{{0,12}}\ (?:choose|pick|select|go\ with)
        | \b{_BEST}(?:\ \w+){{0,3}}\ (?:is|be)
    ):?\ {_LETTER}
    | (?:^|{_NAME}|\(|,\ |\b(?i:so|thus|only|and|but)\ ) ([A-Z]) (?:\)[^,;()]*?)?
      \ is\ (?:the\ |also\ )?(?:most\ )?{_BEST}(?!\ (?!answer|option|choice|one)\w)""",
    re.VERBOSE,
)
_SAID = re.compile(rf"(?:\bis|\bbe|['\u2019]s):? {_LETTER}|(?:{_NAME}| \()([A-Z])\)?\.?$")
_ALTERNATIVE = re.compile(rf"(?i:\b{OR}[ ,]*)+(?:{_NAME}|it is )?\(?(?!I \w|A [a-z])([A-Z])\b")
_BEFORE_OR = re.compile(rf"\b([A-Z])\W* (?i:{OR})")
_RUN = re.compile(r"\b[A-Z](?:(?:, |,? and |/)[A-Z]\b(?! [a-z]{2}(?<! an)|'))+")
_LETTERS = re.compile(r"(?:\W*\b(?:[a-zA-Z]|and|or)\b)+\W*")
_DENIAL = re.compile(rf"{NOT}|{WRONG}|\b(?:neither|false|if)\b|\?$", re.IGNORECASE)


@dataclass(frozen=True, config=OPTIONS)
class Choice(Matching):
    index_from: Literal[0, 1] | None = None

    expects: ClassVar[str] = "one option's letter, such as B"

    @property
    def checked_columns(self) -> list[str]:
        return [self.column] if self.index_from is None else [self.column, *_LISTS]

    def check_row(self, row: Mapping[str, Any]) -> None:
        """Indices that count from 1, read as from 0, show only in one that is past the last option."""
        last = max(self._references(row), default="A")
        for name in _LISTS:
            if isinstance(options := row.get(name), list) and last not in ascii_uppercase[: len(options)]:
                raise ValueError(f"index_from={self.index_from} gives {last}, but {name!r} has {len(options)} options")

    def read(self, reference: Any) -> str | None:
        if index := re.fullmatch(r"(\d\d?)(?:\.0)?", str(reference).strip()):
            return self._letter_at(int(index[1]))
        letters = chosen(reference.strip()) if isinstance(reference, str) else set()
        return (letters.pop() or None) if len(letters) == 1 else None

    def matches(self, text: str, reference: str) -> bool:
        return chosen(text) == {reference}

    def _letter_at(self, index: int) -> str:
        if self.index_from is None:
            raise ValueError(
                f"the reference {index} is not {self.expects}. If it is an index, add "
                "--reward-arg choice.index_from=0 where 0 means A, or choice.index_from=1 where 1 does"
            )
        if not 0 <= index - self.index_from < len(ascii_uppercase):
            raise ValueError(f"with index_from={self.index_from}, the index {index} is no option's")
        return ascii_uppercase[index - self.index_from]


def chosen(text: str) -> set[str]:
    """Every letter that a reply gives as its answer, in capitals. A reply that gives none has the empty one."""
    text = re.sub(r"^(\W{0,4}[A-Z])\.(?=\W{0,2} )", r"\1)", text, flags=re.MULTILINE)  # Not the end of a sentence.
    return {letter.upper() for letter in standing(_REJECTED.sub("", text), _letters)}


def _letters(text: str) -> list[str]:
    if found := boxes(text):
        last = found[-1]
        after = _ALTERNATIVE.match(_plain(last.after).lstrip(" .,("))
        before = re.search(rf"\b([A-Z])\W* (?i:{OR}[ ,]*)+$", _plain(last.before))
        beside = [match[1] for match in (before, after) if match]
        return [letter for box in found for letter in _stated(_plain(box.content)) or [""]] + beside
    if label := last_label(text):
        if label.final and denies(label.before):
            return []
        first, second, *_ = [*map(_plain, sentences(label.after)[:2]), "", ""]
        if letters := _stated(without_reason(first)):
            is_list = _LETTERS.fullmatch(second) or not _LETTERS.fullmatch(first)
            hedge = re.findall(rf"\b([A-Z])\W* (?i:{OR}(?: the)?)$", _plain(label.before[-80:]))
            return letters + hedge + _picked(_lines(label.after)[1:]) + (_found(_HEAD.match(second)) if is_list else [])
        return [] if label.final else _unmarked(label.after)
    return _unmarked(text)


def _unmarked(text: str) -> list[str]:
    """The options that are picked or called correct. Failing that, those that start a line or follow an "is".

    To speak of one, as in "Option D is in Italy", is not to choose it.
    """
    lines = _lines(text)
    if picked := _picked(lines):
        return picked
    lines = list(itertools.takewhile(lambda line: not re.search(r"(?i)\bother(?:s| options| choices)\b", line), lines))
    said = [line for line in lines if _HEAD.match(line) or _SAID.search(line) or _LETTERS.fullmatch(line)]
    if said and re.match(r"(?:So|Thus|Hence|Therefore)\b", said[-1]):  # It ends a walk through the options.
        said = [line for line in said if not _HEAD.match(line)]
    return [letter for line in said for letter in _stated(line)]


def _picked(lines: list[str]) -> list[str]:
    return [letter for line in lines if _PICKED.search(line) and not _DENIAL.search(line) for letter in _stated(line)]


def _lines(text: str) -> list[str]:
    """Its sentences, without the reason that follows a letter. `A:` is short for "Answer:"."""
    lines = [_plain(line) for line in sentences(text) if not line.startswith("A:")]
    return [main if _stated(main := without_reason(line)) else line for line in lines]


def _stated(sentence: str) -> list[str]:
    """An option's own text may hold letters or a "not", as in "D) Both A and B", so there only marked ones count."""
    if _LETTERS.fullmatch(sentence):
        return re.findall(r"\b[a-zA-Z]\b", sentence)
    if not (letters := _found(_HEAD.match(sentence))):
        if _DENIAL.search(sentence):
            return []
        letters = re.findall(r"[A-Z]", " ".join(_RUN.findall(sentence)))
    if offered := _ALTERNATIVE.findall(sentence):
        letters += offered + _BEFORE_OR.findall(sentence)
    return letters + _found(*(match for pattern in (_MARKED, _PICKED, _SAID) for match in pattern.finditer(sentence)))


def _found(*matches: re.Match[str] | None) -> list[str]:
    return ["".join(match.groups("")) for match in matches if match]


def _plain(text: str) -> str:
    return re.sub(r"\\[()\[\]]|[*$`\"{}]", "", unstyled(text[:MAX_CHARACTERS])).strip().removeprefix("- ")
