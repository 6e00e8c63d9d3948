"""A Python function as a tool: its schema, and what becomes of its result or its exception."""

import errno
import functools
import inspect
import re
import socket
import traceback
import warnings
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from ...core.errors import RunError, UsageError
from ...core.images import Image, is_pil
from ...core.parts import image_in
from .tool import Mistake, Tool, image_or_note, in_background, not_shown

_OUTAGES = (ConnectionError, TimeoutError, socket.gaierror, MemoryError, ImportError, RunError, UsageError)
_EXHAUSTED = (errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENETUNREACH, errno.EHOSTUNREACH)
# What `signal` and `sqlite3` say of an episode's thread, whatever the arguments were.
_WRONG_THREAD = re.compile(r"only works in main thread|can only be used in that same thread")
_BLOCKS = ("text", "image", "audio", "video")


def function_tool(function: Callable[..., Any], origin: str) -> Tool:
    schema = schema_of(function, origin)
    return Tool(schema, functools.partial(call, schema["function"]["name"], function), origin)


def schema_of(function: Callable[..., Any], origin: str) -> dict[str, Any]:
    """The schema that transformers makes of its type hints and docstring."""
    from transformers.utils import get_json_schema

    if not (inspect.isroutine(inspect.unwrap(function)) and getattr(function, "__name__", "").isidentifier()):
        raise UsageError(f"The tool {origin} is no named function. Wrap it in a `def` with type hints and a docstring.")
    try:
        schema: dict[str, Any] = get_json_schema(function)
        parameters = inspect.signature(function).parameters.values()
    except Exception as error:  # Also a hint that names nothing.
        raise UsageError(
            f"The tool {origin} has no schema: {str(error).splitlines()[0].rstrip('.!')}.\n"
            "Give each argument a type hint, and describe it under `Args:` in the docstring."
        ) from error
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UsageError(f"The tool {origin} takes {parameter.name!r} in a way that no call can name. Change that.")
    return schema


def call(name: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> list[str]:
    """The result's parts. An exception is the policy's mistake, unless it shows that the tool could not work at all."""
    try:
        result = finished(function(**arguments))
    except Exception as error:
        if _is_outage(error):
            raise
        _say_once(name, error)
        raise Mistake(str(error)) from error
    if is_pil(result) or isinstance(result, Image):
        return [image_or_note(name, "image", result)]
    return [_part(name, block) for block in result] if is_content(result) else [str(result)]


def _part(tool: str, block: Mapping[str, Any]) -> str:
    if block["type"] == "image":
        return image_or_note(tool, "image", image_in(block))
    return block["text"] if block["type"] == "text" else not_shown(tool, block["type"])


def finished(result: Any) -> Any:
    """What a plain or an async function returned."""
    if not inspect.isawaitable(result):
        return result
    value, ended = in_background(_awaited(result)).result()
    if ended:
        raise ended
    return value


def is_content(value: object) -> bool:
    """Whether it is a list of content blocks, such as `{"type": "text", "text": ...}`, and not a list of data."""
    blocks = value if isinstance(value, list) else []
    return bool(blocks) and all(isinstance(b, dict) and b.get("type") in _BLOCKS and b["type"] in b for b in blocks)


async def _awaited(result: Awaitable[Any]) -> tuple[Any, SystemExit | None]:
    try:
        return await result, None
    except SystemExit as ended:  # It would stop the loop, under every other call.
        return None, ended


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, _OUTAGES) or getattr(error, "errno", None) in _EXHAUSTED or _WRONG_THREAD.search(str(error)):
        return True
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_outage, error.exceptions))
    # An HTTP client wraps a failed connection in a class of its own. A built-in class is the tool's own verdict.
    cause = error.__cause__ or error.__context__
    return cause is not None and type(error).__module__ != "builtins" and _is_outage(cause)


def _say_once(name: str, error: Exception) -> None:
    """Tell the user, since a bug in the tool looks the same. Arguments that never entered the tool are no news."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if Path(frame.filename).parent != Path(__file__).parent:
        warnings.warn(
            f"The tool {name} raised {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}. "
            "The policy is shown that as its own mistake. Where it is not, raise grpoctl.RunError.",
            stacklevel=1,
        )
