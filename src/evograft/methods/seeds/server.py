"""Serves the tools beside this file over MCP.

    pip install --only-binary :all: -r tools/requirements.txt
    python server.py

A model wrote them, and here no sandbox holds them. Read them first.
"""

import runpy
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError


def with_errors_shown(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let the client read a tool's error, since it often says how to correct the call."""

    @wraps(function)
    def call(**arguments: Any) -> Any:
        try:
            return function(**arguments)
        except Exception as error:
            raise ToolError(f"{type(error).__name__}: {error}") from error

    return call


server = MCPServer("tools", log_level="WARNING")
for file in sorted(Path(__file__).with_name("tools").glob("[!_]*.py")):
    tool = runpy.run_path(str(file))[file.stem]
    server.add_tool(with_errors_shown(tool), structured_output=False)

if __name__ == "__main__":
    server.run()
