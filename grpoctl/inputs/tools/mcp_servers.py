"""An MCP server's tools: listing them, whose session a call goes to, and what its result becomes."""

import json
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from ...core.errors import UsageError, import_extra
from ...core.images import Image
from ...core.progress import log
from ...core.scrubbing import scrubbed_error
from .mcp_commands import is_url
from .mcp_session import Session
from .tool import Mistake, Tool, image_or_note, not_shown

START_SECONDS = 120.0
_IN_ERROR = "An error reaches the policy as text"


class McpServer:
    """Members of a group must start from the same state. So episodes share a session only if none can change it."""

    def __init__(self, spec: str, shared: bool | None, timeout: float) -> None:
        import_extra("mcp.client.client", "mcp")
        self._name = scrubbed_error(spec)
        self._caller = partial(_Caller, spec, self._name, timeout)
        self._listed = _list_tools(spec, self._name, min(timeout, START_SECONDS))
        writers = [tool.name for tool in self._listed if not (tool.annotations and tool.annotations.read_only_hint)]
        self._shared = self._caller() if shared or (shared is None and not writers) else None
        if writers and shared is None and is_url(spec):
            log.warning(
                f"{self._name} does not mark {writers[0]} as read-only. Each episode gets a session of its own, but "
                "what the server keeps beyond a session, one episode leaves for the next."
            )
        elif writers and shared is None:
            log.info(
                f"Each episode that calls {self._name} starts its own, as {writers[0]} is not marked read-only. "
                "If no tool changes anything, --set env.mcp_shared=true is faster."
            )

    def tools(self, episode: ExitStack) -> list[Tool]:
        caller = self._shared or episode.enter_context(closing(self._caller()))
        return [Tool(_schema(tool), partial(caller.call, tool.name), self._name) for tool in self._listed]

    def close(self) -> None:
        if self._shared:
            self._shared.close()


class _Caller:
    """Connects at the first call, and anew after a fault, for the episodes that are played again."""

    def __init__(self, spec: str, name: str, timeout: float) -> None:
        self._spec, self._name, self._timeout = spec, name, timeout
        self._session: Session | None = None
        self._closed, self._lock = False, threading.Lock()

    def call(self, tool: str, arguments: Mapping[str, Any]) -> list[str]:
        from mcp import MCPError
        from mcp.types import INVALID_PARAMS

        try:
            json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
        except ValueError as error:  # It would break the connection, and so go unpunished.
            raise Mistake("The arguments are not valid JSON.") from error
        session = self._connected()
        try:
            result = session.ask(lambda client: client.call_tool(tool, dict(arguments)), self._timeout)
        except Exception as error:
            if isinstance(error, MCPError) and error.code == INVALID_PARAMS:
                raise Mistake(error.message) from error
            said = session.stderr()
            self._drop(session)
            failure = ConnectionError(f"The MCP server {self._name} failed in {tool}: {_reason(error)}")
            raise failure from (RuntimeError(f"The server's stderr ends:\n{said}") if said else error)
        if result.is_error:
            parts = _parts(tool, result)
            raise Mistake("\n".join(not_shown(tool, "image", _IN_ERROR) if isinstance(p, Image) else p for p in parts))
        return _parts(tool, result)

    def close(self) -> None:
        with self._lock:
            self._closed, session = True, self._session
        if session:
            self._drop(session)

    def _connected(self) -> Session:
        with self._lock:
            if self._closed:
                raise ConnectionError(f"The connection to {self._name} was closed.")
            self._session = self._session or Session(self._spec)
            return self._session

    def _drop(self, session: Session) -> None:
        with self._lock:
            if self._session is not session:
                return
            self._session = None
        session.close()


def _list_tools(spec: str, name: str, timeout: float) -> list[Any]:
    with closing(Session(spec)) as session:
        try:
            tools = session.ask(_all_pages, timeout)
        except Exception as error:
            said = "".join(f"\nIt said: {line}" for line in session.stderr().splitlines()[-1:])
            cure = "Give the URL of its streamable HTTP endpoint." if is_url(spec) else "Check the command."
            raise UsageError(f"--mcp {name} lists no tools: {_reason(error)}. {cure}{scrubbed_error(said)}") from None
    if not tools:
        raise UsageError(f"--mcp {name} has no tools. Leave it out.")
    return tools


async def _all_pages(client: Any) -> list[Any]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return sorted(tools, key=lambda tool: tool.name)  # The protocol promises no order, and the prompt needs one.


def _schema(tool: Any) -> dict[str, Any]:
    parameters = dict(tool.input_schema)
    with suppress(RecursionError):  # A type that holds itself keeps its references.
        known = {f"#/$defs/{name}": schema for name, schema in parameters.get("$defs", {}).items()}
        parameters = _inlined({key: value for key, value in parameters.items() if key != "$defs"}, known)
    parameters["properties"] = {
        name: {} if field is True else field
        for name, field in parameters.get("properties", {}).items()
        if field is not False
    }
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _inlined(schema: Any, known: Mapping[str, Any]) -> Any:
    """A schema with its references written out. Many templates show only `properties`, and so no `$defs`."""
    if isinstance(schema, list):
        return [_inlined(item, known) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(target := known.get(str(schema.get("$ref"))), dict):
        return _inlined(target | {key: value for key, value in schema.items() if key != "$ref"}, known)
    return {key: _inlined(value, known) for key, value in schema.items()}


def _parts(tool: str, result: Any) -> list[str]:
    if not result.content and result.structured_content is not None:
        return [json.dumps(result.structured_content, ensure_ascii=False)]
    return [_part(tool, getattr(part, "resource", part)) for part in result.content]


def _part(tool: str, part: Any) -> str:
    if hasattr(part, "text"):
        return str(part.text)
    if getattr(part, "type", None) == "resource_link":
        return str(part.uri)
    if (part.mime_type or "").startswith("image/"):
        return image_or_note(tool, part.mime_type, f"data:image;base64,{getattr(part, 'data', None) or part.blob}")
    return not_shown(tool, part.mime_type or "binary")


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return scrubbed_error(str(error).partition("\n")[0].rstrip(".") or type(error).__name__)
