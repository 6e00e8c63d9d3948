"""Rewards that compare a reply with the reference answer in a column."""

import json
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveFloat
from pydantic.dataclasses import dataclass

from .answers import final_values, is_marked
from .marks import marked_text
from .rule import OPTIONS, Reply, Rule, holds_within, strict_json
from .values import is_list, is_percentage, is_plain, is_readable, load_parser, number, same_mathematics

SECONDS = 3.0


@dataclass(frozen=True, config=OPTIONS)
class Matching(Rule):
    """A list of references allows any of them. A row without one is not scored."""

    column: str = "answer"

    expects: ClassVar[str] = "text"

    @property
    def required_columns(self) -> list[str]:
        return [self.column]

    @property
    def checked_columns(self) -> list[str]:
        return [self.column]

    def check_row(self, row: Mapping[str, Any]) -> None:
        self._references(row)

    def score(self, reply: Reply) -> float | None:
        references, text = self._references(reply.row), reply.message.text.strip()
        return float(any(self.matches(text, reference) for reference in references)) if references else None

    def read(self, reference: Any) -> Any:
        """The reference as `matches` takes it, or None if it cannot be read."""
        return reference

    def matches(self, text: str, reference: Any) -> bool:
        raise NotImplementedError

    def _references(self, row: Mapping[str, Any]) -> list[Any]:
        cell, references = row[self.column], []
        for item in cell if isinstance(cell, list) else [cell]:
            if item is not None:
                references.append(self.read(item))
                if references[-1] is None:
                    raise ValueError(f"the reference {item!r:.80} in the column {self.column!r} is not {self.expects}")
        return references


@dataclass(frozen=True, config=OPTIONS)
class ExactMatch(Matching):
    ignore_case: bool = False
    extract: bool = True

    def matches(self, text: str, reference: Any) -> bool:
        answers = [text, marked_text(text) if self.extract else None]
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
class Numeric(Matching):
    abs_tol: NonNegativeFloat | None = None
    rel_tol: NonNegativeFloat = 0.0

    expects: ClassVar[str] = "one number"

    def read(self, reference: Any) -> tuple[Fraction, bool] | None:
        written = _written(reference)
        values = final_values(written)
        numbers = {number(value) for value in values}
        return (found, is_percentage(values[0])) if len(numbers) == 1 and (found := numbers.pop()) is not None else None

    def matches(self, text: str, reference: tuple[Fraction, bool]) -> bool:
        values = final_values(text)
        if not all(map(is_plain, filter(None, values))):
            load_parser()
        return holds_within(SECONDS, lambda: all(self._same(value, *reference) for value in values))

    def _same(self, answer: str, expected: Fraction, percentage: bool) -> bool:
        if (given := number(answer)) is None:
            return False
        if is_percentage(answer) and not percentage and 0 < abs(expected) < 1 and self._close(given / 100, expected):
            return True
        if percentage and not is_percentage(answer) and 0 < abs(given) < 1 and self._close(given, expected / 100):
            return True
        return self._close(given, expected)

    def _close(self, given: Fraction, expected: Fraction) -> bool:
        """By default, to six decimal places, and to four significant digits however small the reference is."""
        gap = abs(given - expected)
        if gap <= Fraction(str(self.rel_tol)) * abs(expected):
            return True
        if self.abs_tol is None:
            return gap < min(Fraction(1, 10**6), abs(expected) / 10**4)
        return gap <= Fraction(str(self.abs_tol))


@dataclass(frozen=True, config=OPTIONS)
class Math(Matching):
    seconds: PositiveFloat = SECONDS

    expects: ClassVar[str] = "one mathematical answer"

    def read(self, reference: Any) -> str | None:
        written = _written(reference)
        if is_marked(written):
            written = ", ".join(values) if all(values := final_values(written)) else ""
        return written if is_readable(written) else None

    def matches(self, text: str, reference: str) -> bool:
        def same() -> bool:
            if (
                len(values) > 1
                and all(values)
                and is_list(reference)
                and same_mathematics(reference, ", ".join(values))
            ):
                return True
            return all(same_mathematics(reference, value) for value in values)

        load_parser()
        values = final_values(text)
        return holds_within(self.seconds, same)


def _as_text(reference: Any) -> str:
    return reference if isinstance(reference, str) else json.dumps(reference)


def _written(reference: Any) -> str:
    """A number or text as text. Anything else is empty: also an object that a CSV file holds as text."""
    if isinstance(reference, str):
        return "" if re.match(r"\s*[{\[]+\s*['\"]", reference) else reference.strip()
    if isinstance(reference, float):
        return format(Decimal(str(reference)), "f") if Decimal(reference).is_finite() else ""
    return str(reference) if isinstance(reference, int) and not isinstance(reference, bool) else ""
