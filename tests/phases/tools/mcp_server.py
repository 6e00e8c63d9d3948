"""A real MCP server, which lists one tool a page. `read-only` marks its tools so, and a number is a socket to serve."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from mcp import MCPError, types
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel


class Paged(MCPServer):
    async def _handle_list_tools(self, context, params):
        tools = [tool for tool in await self.list_tools() if not Path(f"without-{tool.name}").exists()]
        place = int((params and params.cursor) or 0)
        return types.ListToolsResult(tools=[tools[place]], next_cursor=str(place + 1) if tools[place + 1 :] else None)


class Pen(BaseModel):
    width: int


server = Paged("tally")
tool = server.tool(annotations=types.ToolAnnotations(read_only_hint="read-only" in sys.argv))
total = 0


@tool
async def add(amount: int) -> int:
    """Add to the tally."""
    global total
    if amount < 0:
        raise ToolError("Only upwards.")
    if amount == 0:
        raise MCPError(types.INVALID_PARAMS, "Not zero.")
    total += amount
    return total


@tool
def draw(pen: Pen | None = None):
    """Draw the tally."""
    return ["Here it is.", Image(data=b"...", format="png")]


@tool
async def crash() -> str:
    """Die, unless that has happened before."""
    if not Path("crashed").exists():
        Path("crashed").touch()
        print("Out of beads.", file=sys.stderr, flush=True)
        os._exit(1)
    return "alive"


@tool
async def hang() -> str:
    """Start a process, and answer nothing more."""
    note(subprocess.Popen(["sleep", "100"]).pid)
    Path("hanging").touch()
    time.sleep(100)


def note(pid):
    with Path("pids").open("a") as file:
        print(pid, file=file)


note(os.getpid())
if sys.argv[-1].isdecimal():
    import uvicorn

    config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[-1]))])
else:
    server.run()
