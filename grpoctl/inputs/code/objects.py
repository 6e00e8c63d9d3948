"""Functions and classes that a Python caller gives as they are. A run's settings hold only their names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ...core.errors import UsageError

PREFIX = "<python "

_given: ContextVar[Mapping[str, Any]] = ContextVar("given")


@contextmanager
def providing(objects: Mapping[str, Any]) -> Iterator[None]:
    """Let each key serve as a spec that finds its object, within this block."""
    token = _given.set(objects)
    try:
        yield
    finally:
        _given.reset(token)


def object_spec(keyword: str, name: str) -> str:
    return f"{PREFIX}{keyword}>:{name}"


def is_object(spec: str) -> bool:
    return spec.startswith(PREFIX)


def find_object(spec: str) -> Any:
    if spec not in (given := _given.get({})):
        keyword, _, name = spec.removeprefix(PREFIX).partition(">:")
        raise UsageError(
            f"The {keyword} {name} was given as a Python object, and a run stores no code. "
            f"Give it again in Python: grpoctl.resume(RUN, {keyword}=...), or likewise to any other function."
        )
    return given[spec]
