"""Which source gives each group of a mixture."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Generic, TypeVar

Key = TypeVar("Key")


class Apportionment(Generic[Key]):
    """An endless order of the keys. In its first n places, each has its share of n, rounded up or down.

    This is the quota method (Balinski and Young 1975). It depends on the weights alone, so a resume needs no state.
    """

    def __init__(self, weights: Mapping[Key, float]) -> None:
        exact = {key: Fraction(str(weight)) for key, weight in weights.items() if weight}
        self._shares = {key: weight / sum(exact.values()) for key, weight in exact.items()}
        self._counts = dict.fromkeys(exact, 0)
        self._order: list[Key] = []

    def at(self, place: int) -> Key:
        counts, shares = self._counts, self._shares
        while (size := len(self._order) + 1) <= place + 1:
            behind = [key for key in shares if counts[key] < size * shares[key]]
            self._order.append(key := min(behind, key=lambda key: (counts[key] + 1) / shares[key]))
            counts[key] += 1
        return self._order[place]

    @property
    def round(self) -> int:
        """Any run of this many places has every key."""
        return math.ceil(2 / min(self._shares.values())) if len(self._shares) > 1 else 1
