"""One connection to an MCP server, through the official SDK, for threads that are not async."""

import asyncio
import logging
import os
import tempfile
from collections.abc import Callable, Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import IO, Any, TypeVar

from .mcp_commands import is_url, watched
from .tool import in_background

T = TypeVar("T")

CLOSE_SECONDS = 10.0
LOG_BYTES = 2000

# Else Python prints a traceback for each stray line of a server. A fault that matters is also raised.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Session:
    """It connects in the background. For a command, that starts a process, which ends with the session."""

    def __init__(self, spec: str) -> None:
        self._client: Future[Any] = Future()
        self._closing = asyncio.Event()
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._holding = in_background(self._hold(spec, self._log))

    def ask(self, request: Callable[[Any], Coroutine[Any, Any, T]], timeout: float) -> T:
        """Make a request of the SDK's client. Raises what it does, or what ended the connection, or TimeoutError."""
        asking = in_background(request(self._await(self._client, timeout)))
        try:
            return self._await(asking, timeout)
        finally:
            asking.cancel()

    def stderr(self) -> str:
        """The end of what the server's process has written there."""
        if self._log.closed:
            return ""
        start = max(os.fstat(self._log.fileno()).st_size - LOG_BYTES, 0)
        return os.pread(self._log.fileno(), LOG_BYTES, start).decode(errors="replace").strip()

    def close(self) -> None:
        in_background(self._let_go())
        wait([self._holding], CLOSE_SECONDS)
        self._log.close()

    def _await(self, future: Future[T], timeout: float) -> T:
        either: list[Future[Any]] = [future, self._holding]
        if not wait(either, timeout, FIRST_COMPLETED).done:
            raise TimeoutError(f"no answer within {timeout:g} s (rollout.turn_timeout)")
        if not future.done():
            raise self._holding.exception() or ConnectionError("the connection was closed")
        return future.result()

    async def _hold(self, spec: str, log: IO[str]) -> None:
        """The SDK's client must be entered and left by one task."""
        import anyio
        import mcp

        program, *arguments = watched(spec)
        process = mcp.StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
        with anyio.CancelScope() as self._scope:
            async with mcp.Client(spec if is_url(spec) else mcp.stdio_client(process, log)) as client:  # type: ignore[arg-type]
                self._client.set_result(client)
                await self._closing.wait()

    async def _let_go(self) -> None:
        self._closing.set()
        if not self._client.done():
            self._scope.cancel()
