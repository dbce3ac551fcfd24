"""An MCP server made with the real SDK, whose tools can fail in each way. With a port it serves HTTP."""

import os
import subprocess
import sys
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError

server, notes = MCPServer("notes"), []


@server.tool()
def note(text: str) -> str:
    """Keep a note."""
    if text == "die" and not (died := Path(os.environ["DIED"])).exists():
        died.touch()
        os._exit(1)
    if not text:
        raise ToolError("A note cannot be empty.")
    notes.append(text)
    return f"{len(notes)} kept"


@server.tool()
def count() -> str:
    if "fatal" in notes:
        print("Out of notes.", file=sys.stderr, flush=True)
        os._exit(1)
    return str(len(notes))


@server.tool()
def start_helper() -> str:
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return str(subprocess.Popen(["sleep", "60"], start_new_session=True, **quiet).pid)


@server.tool()
def picture():
    return ["Look:", Image(data=b"png", format="png")]


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


if __name__ == "__main__":
    server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
