"""A stream of its own for each episode, out of the generators that `random` and NumPy share among all threads."""

import inspect
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()


def draws_at_random(cls: type) -> bool:
    """Whether its code, or a function of its module that this names, uses one of those generators."""
    members = [member for base in cls.__mro__ for member in vars(base).values()]
    waiting = [getattr(member, "fget", None) or getattr(member, "__func__", member) for member in members]
    seen = set()
    while waiting:
        value = waiting.pop()
        if value is random or type(getattr(value, "__self__", None)).__name__ in ("Random", "RandomState"):
            return True
        if inspect.isfunction(value) and (value := inspect.unwrap(value)) not in seen and inspect.isfunction(value):
            seen.add(value)
            if "random" in (names := _names(value.__code__)):
                return True
            named = [value.__globals__.get(name) for name in names]
            waiting += [item for item in named if not inspect.isfunction(item) or item.__module__ == value.__module__]
    return False


def _names(code: Any) -> set[str]:
    return {*code.co_names, *code.co_freevars}.union(*(_names(c) for c in code.co_consts if inspect.iscode(c)))


class Stream:
    def __init__(self, seed: int) -> None:
        import numpy

        self._states = random.Random(seed).getstate(), numpy.random.RandomState(seed % 2**32).get_state()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within the block the shared generators are this stream's, so only one such block runs at a time."""
        with _lock:
            self._swap()
            try:
                yield
            finally:
                self._swap()

    def _swap(self) -> None:
        import numpy

        ours, self._states = self._states, (random.getstate(), numpy.random.get_state())
        random.setstate(ours[0])
        numpy.random.set_state(ours[1])
