"""New arguments for a function, near those that its tests pass, so that they likely stay where it is specified."""

import copy
import random
import string
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from .values import is_plain

ALPHABETS = (string.ascii_lowercase, string.ascii_uppercase, string.digits)


class Varier:
    """A number stays within its parameter's range in `calls`, widened by `slack`. Text keeps its punctuation."""

    def __init__(self, calls: Sequence[dict[str, Any]], names: Collection[str], slack: int) -> None:
        self._random = random.Random(slack)
        self._names, self._slack = names, slack
        self._seen: dict[str, list[Any]] = defaultdict(list)
        for arguments in calls:
            for name, value in arguments.items():
                self._seen[name] += _leaves(value if is_plain(value) else _public(value))

    def vary(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """An object's public attributes are changed only where nothing else can be, as that may break its rules."""
        varied = copy.deepcopy(arguments)
        names = [name for name in arguments if name in self._names]
        slots = [(name, varied, name) for name in names if is_plain(varied[name]) and [*_leaves(varied[name])]]
        slots = slots or [(name, vars(varied[name]), key) for name in names for key in _public(varied[name])]
        if slots and self._random.random() < 0.25:
            name, holder, key = self._random.choice(slots)
            if leaves := [*_leaves(holder[key])]:
                old = self._random.choice(leaves)
                old = self._random.choice(old) if isinstance(old, str) and old else old
                new = self._character(old, name) if isinstance(old, str) else self._changed(old, name)
                for _, holder, key in slots:
                    holder[key] = _renamed(holder[key], old, new)
        elif slots:
            for name, holder, key in self._random.choices(slots, k=self._random.randint(1, len(slots) + 1)):
                holder[key] = self._changed(holder[key], name)
        return varied

    def _changed(self, value: Any, name: str) -> Any:
        if type(value) in (int, float):
            return self._number(value, name)
        if type(value) not in (str, bytes, list, tuple, set, dict) or not value:
            return value
        items = sorted(value, key=repr) if type(value) is set else [*value]
        at = self._random.randrange(len(items))
        if type(value) is dict:
            return value | {items[at]: self._changed(value[items[at]], name)}
        if type(value) is str and not items[at].isalnum():
            return value
        if type(value) is not tuple and len(items) > 1 and self._random.random() < 0.25:
            items[at : at + 1] = [items[at]] * self._random.choice((0, 2))
        elif type(value) is str:
            items[at] = self._character(items[at], name)
        elif type(value) is bytes:
            items[at] ^= self._random.randrange(16)
        else:
            items[at] = self._changed(items[at], name)
        return "".join(items) if type(value) is str else type(value)(items)

    def _number(self, value: float, name: str) -> float:
        seen = [number for number in self._seen[name] if type(number) in (int, float)]
        low, high = min(seen), max(seen) + self._slack
        low -= self._slack * (low < 0)
        if self._random.random() < 0.7:
            reach = max(4, abs(value) // 2) + self._slack
            low, high = max(low, value - reach), min(high, value + reach)
        if type(value) is int:
            return self._random.randint(int(low), int(high))
        return round(self._random.uniform(low, high), 3)

    def _character(self, old: str, name: str) -> str:
        alphabet = next((alphabet for alphabet in ALPHABETS if old and old in alphabet), None)
        if alphabet is None:
            return old
        seen = {character for text in self._seen[name] if type(text) is str for character in text}
        return self._random.choice(alphabet if self._slack else [each for each in alphabet if each in seen] or old)


def _public(value: Any) -> dict[str, Any]:
    attributes = {} if callable(value) else getattr(value, "__dict__", {})
    return {key: item for key, item in attributes.items() if not key.startswith("_") and is_plain(item)}


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, set, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _leaves(item)
    elif type(value) in (int, float, str, bytes):
        yield value


def _renamed(value: Any, old: Any, new: Any) -> Any:
    """With `new` for each `old`, so that what was equal stays equal: a palindrome, a prefix, the nodes of a graph."""
    if type(value) in (list, tuple, set, dict):
        return type(value)(_renamed(item, old, new) for item in (value.items() if type(value) is dict else value))
    if type(value) is not type(old):
        return value
    return value.replace(old, new) if type(value) is str else new if value == old else value
