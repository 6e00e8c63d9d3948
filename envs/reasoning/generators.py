"""From the user's names and arguments to the generators that they stand for."""

import difflib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpoctl import UsageError

from .review import REFUSED

ALL = "all"
Catalogue = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Generator:
    """One of the library's, at a level of its curriculum, or at its default settings."""

    name: str
    level: int | None
    arguments: Mapping[str, Any]

    def __str__(self) -> str:
        return self.name if self.level is None else f"{self.name} at level {self.level}"


def choose(
    catalogue: Catalogue, asked: Sequence[str], levels: Sequence[int], arguments: Mapping[str, Any]
) -> list[Generator]:
    """Each generator gets those of the `arguments` that it knows."""
    names = sorted({name for word in asked for name in _named(catalogue, word)})
    known = {argument for name in names for argument in catalogue[name]["arguments"]} - {"seed", "size"}
    for argument in sorted(arguments.keys() - known):
        ours = ["task", "levels", "size", "seed", "instruction", "partial_credit"]
        raise _unknown("--env-arg", argument, [*ours, *sorted(known)])
    chosen = []
    for name in names:
        own = {key: value for key, value in arguments.items() if key in catalogue[name]["arguments"]}
        count = catalogue[name]["levels"]
        if missing := [level for level in levels if level >= count]:
            has = f"the levels 0 to {count - 1}" if count else "no levels"
            leave_out(name, asked, f"{name} has {has}, so not {missing[0]}. Change --env-arg levels.")
        kept: list[int | None] = [level for level in levels if level not in missing] if levels else [None]
        chosen += [Generator(name, level, own) for level in kept]
    return chosen


def leave_out(name: str, asked: Sequence[str], reason: str) -> None:
    """Refuse a generator that was asked for by name. Of a category, it is only left out."""
    if name in asked:
        raise UsageError(reason)
    warnings.warn(f"Left out: {reason}", stacklevel=1)


def _named(catalogue: Catalogue, word: str) -> list[str]:
    names = [word] if word in catalogue else [n for n in catalogue if word in (ALL, catalogue[n]["category"])]
    if not names:
        categories = sorted({entry["category"] for name, entry in catalogue.items() if name not in REFUSED})
        raise _unknown("reasoning-gym generator or category", word, [ALL, *categories], catalogue)
    for name in names:
        if name in REFUSED:
            leave_out(name, [word], f"reasoning-gym's {name} is refused: {REFUSED[name]}.")
    return [name for name in names if name not in REFUSED]


def _unknown(kind: str, word: str, listed: Sequence[str], further: Iterable[str] = ()) -> UsageError:
    near = difflib.get_close_matches(word, [*listed, *further], n=1)
    cure = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(listed[:30])}."
    return UsageError(f"Unknown {kind} {word!r}. {cure}")
