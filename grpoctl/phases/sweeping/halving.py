"""Successive halving (Jamieson and Talwalkar 2016): how far each round trains, and who goes on."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Scores = Mapping[int, float]
"""One round's validation scores, by the candidates' numbers. Higher is better, and one that failed has none."""


class Round(NamedTuple):
    """At most this many `candidates` train up to `step`."""

    step: int
    candidates: int


def rounds_for(candidates: int, steps: int) -> list[Round]:
    """Each round has half the candidates and twice the steps of the one before. Two reach the last step."""
    count = math.ceil(math.log2(candidates))
    rounds = [Round(steps >> (count - 1 - index), math.ceil(candidates / 2**index)) for index in range(count)]
    first, *later = (each for each in rounds if each.step)
    return [Round(first.step, candidates), *later]


def ranked(history: Sequence[Scores]) -> list[int]:
    """The latest round's candidates, best first. A tie goes to the better in earlier rounds, and then to the first."""
    return sorted(history[-1], key=lambda number: (*(-scores[number] for scores in reversed(history)), number))
