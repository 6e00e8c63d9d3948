"""Rewards for a reply's length and variety."""

from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from .rule import OPTIONS, Reply, Rule

_CHARACTERS_PER_WORD = 8


@dataclass(frozen=True, config=OPTIONS)
class Length(Rule):
    min_length: PositiveInt = 1
    max_length: PositiveInt = 1000
    unit: Literal["characters", "words", "tokens"] = "characters"

    def __post_init__(self) -> None:
        if self.min_length > self.max_length:
            raise ValueError(f"min_length {self.min_length} is above max_length {self.max_length}")

    def score(self, reply: Reply) -> float | None:
        if not (words := reply.message.content.split()):
            return 0.0
        size = {"characters": len(reply.message.content), "words": len(words), "tokens": reply.tokens}[self.unit]
        if not size:  # A scripted policy samples no tokens.
            return None
        unpadded = len(" ".join(words)) if self.unit == "characters" else size
        return max(0.0, min(1.0, unpadded / self.min_length, 2 - size / self.max_length))


@dataclass(frozen=True, config=OPTIONS)
class Repetition(Rule):
    ngram_size: PositiveInt = 3

    def score(self, reply: Reply) -> float:
        if not (words := tuple(reply.message.content.casefold().split())):
            return 0.0
        # Runs of characters catch loops with no spaces, and languages written without them.
        letters = _distinct_share("".join(words), self.ngram_size * _CHARACTERS_PER_WORD)
        return min(_distinct_share(words, self.ngram_size), letters)


def _distinct_share(items: Sequence[str], size: int) -> float:
    count = len(items) - size + 1
    return len({items[start : start + size] for start in range(count)}) / count if count > 0 else 1.0
