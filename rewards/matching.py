"""Rewards that compare a reply with the reference answer in a column."""

import functools
import json
import logging
import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat
from pydantic.dataclasses import dataclass

from .answers import marked_answer
from .rule import OPTIONS, Reply, Rule, holds_within, strict_json

MAX_MATH_CHARACTERS = 1000

_NUMBER = re.compile(
    r"(?<![\d.])(?P<sign>(?<!\w)-[$€£]?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3}){1,30}(?!\d)|\d++)(?:\.\d++)?|\.\d++)(?P<power>[eE][-+]?\d++)?"
    r"(?: ?/ ?(?P<divisor>\d++(?!\.\d)))?"
)


@dataclass(frozen=True, config=OPTIONS)
class _Reference(Rule):
    column: str = "answer"

    @property
    def required_columns(self) -> list[str]:
        return [self.column]

    def score(self, reply: Reply) -> float | None:
        """A list of references allows any of them. A row without one is not scored."""
        reference = reply.row[self.column]
        references = [item for item in (reference if isinstance(reference, list) else [reference]) if item is not None]
        text = reply.message.text.strip()
        return float(any(self.matches(text, item) for item in references)) if references else None

    def matches(self, text: str, reference: Any) -> bool:
        raise NotImplementedError


@dataclass(frozen=True, config=OPTIONS)
class ExactMatch(_Reference):
    ignore_case: bool = False
    extract: bool = True

    def matches(self, text: str, reference: Any) -> bool:
        answers = [text, marked_answer(text) if self.extract else None]
        return any(self._same(answer, reference) for answer in answers if answer)

    def _same(self, answer: str, reference: Any) -> bool:
        if isinstance(reference, dict):
            try:
                return json.dumps(strict_json(answer), sort_keys=True) == json.dumps(reference, sort_keys=True)
            except (ValueError, RecursionError):
                return False
        answer, expected = (unicodedata.normalize("NFC", text.strip()) for text in (answer, _as_text(reference)))
        return answer.casefold() == expected.casefold() if self.ignore_case else answer == expected


@dataclass(frozen=True, config=OPTIONS)
class Numeric(_Reference):
    abs_tol: NonNegativeFloat = 1e-6
    rel_tol: NonNegativeFloat = 0.0

    def matches(self, text: str, reference: Any) -> bool:
        expected = _final_number(_as_text(reference))
        if expected is None:
            raise ValueError(f"the reference {reference!r:.80} in the column {self.column!r} is not one number")
        number = _final_number(text)
        tolerance = max(Fraction(str(self.abs_tol)), Fraction(str(self.rel_tol)) * abs(expected))
        return number is not None and abs(number - expected) <= tolerance


@dataclass(frozen=True, config=OPTIONS)
class Math(_Reference):
    seconds: PositiveFloat = 3.0

    def matches(self, text: str, reference: Any) -> bool:
        from math_verify import verify

        written = format(Decimal(str(reference)), "f") if isinstance(reference, float) else _as_text(reference)
        if not (expected := _parse_math(marked_answer(written) or written)):
            raise ValueError(f"the reference {reference!r:.80} in the column {self.column!r} is not mathematics")
        marked = marked_answer(text)
        answer = text if marked is None else marked
        if not answer or len(answer) > MAX_MATH_CHARACTERS:
            return False
        return holds_within(self.seconds, lambda: verify(expected, _parse_math(answer), timeout_seconds=None))


def _as_text(reference: Any) -> str:
    return reference if isinstance(reference, str) else json.dumps(reference)


def _final_number(text: str) -> Fraction | None:
    """The only number of the marked answer, else of the reply, else of its closing sentence after any `=`."""
    marked = marked_answer(text)
    places = [text] if marked is None else [marked]
    closing = re.split(r"\n|(?<=[.!?]) ", places[0])[-1]
    if re.search(r"=|[^\W\d]{2}", closing):  # A bare number at the end of a list is no conclusion.
        places.append(closing.rpartition("=")[2])
    for place in places:
        place = re.sub(r"\\[dt]?frac\{(\d++)\}\{(\d++)\}", r"\1/\2", place.replace("\u2212", "-").replace("{,}", ","))
        if len(numbers := {_value(match) for match in _NUMBER.finditer(place)}) == 1:
            return numbers.pop()
    return None


def _value(match: re.Match[str]) -> Fraction | None:
    power = match["power"] or ""
    if len(match[0]) > 400 or len(power) > 5 or not (divisor := int(match["divisor"] or 1)):
        return None
    return Fraction(match["digits"].replace(",", "") + power) * (-1 if match["sign"] else 1) / divisor


@functools.lru_cache(maxsize=256)
def _parse_math(text: str) -> list[Any]:
    """All of the text as one expression. Left to search it, math-verify would pick one number out of many."""
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own time limits are off.
    latex = text.strip().removesuffix(".").strip("$")
    if re.fullmatch(r"[-\d.]+(\s+[\d.]+)+", latex):  # It would read the list `3 4` as one number.
        return [latex]
    config = [LatexExtractionConfig(boxed_match_priority=0)]
    return list(parse(f"\\boxed{{{latex}}}", config, extraction_mode="first_match", parsing_timeout=None))
