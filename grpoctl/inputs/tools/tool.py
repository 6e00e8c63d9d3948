"""What a tool is to the loop, wherever it comes from."""

import asyncio
import threading
import warnings
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from ...core.errors import UsageError
from ...core.images import BadImage, Image

T = TypeVar("T")

_loops: list[asyncio.AbstractEventLoop] = []
_lock = threading.Lock()


class Mistake(Exception):
    """A call failed through the policy's fault. The policy is shown the message, and the episode goes on."""


@dataclass(frozen=True)
class Tool:
    """`call` takes the policy's arguments and gives the texts and images to show it. `origin` says whose tool it is."""

    schema: Mapping[str, Any]
    call: Callable[[Mapping[str, Any]], Sequence[str]]
    origin: str

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    found: dict[str, Tool] = {}
    for tool in tools:
        if tool.name in found:
            origins = f"{found[tool.name].origin} and {tool.origin}"
            raise UsageError(f"Two tools are named {tool.name!r}, from {origins}. Rename one, or leave it out.")
        found[tool.name] = tool
    return found


def not_shown(tool: str, kind: str, why: str = "The policy takes only text and images") -> str:
    """What stands in a result for a part that is neither text nor an image. The user is told too."""
    warnings.warn(f"The tool {tool} returned {kind} content. {why}, so it gets a note.", stacklevel=1)
    return f"[{kind} content, not shown]"


def image_or_note(tool: str, kind: str, source: Any) -> str:
    try:
        return Image.of(source)
    except BadImage as error:
        return not_shown(tool, kind, f"The policy cannot be shown it ({error})")


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start it on the one event loop of all tools. A client that a module keeps is bound to the first that uses it."""
    with _lock:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[0].run_forever, name="tools", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(work, _loops[0])
