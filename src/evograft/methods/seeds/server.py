"""Serves the tools beside this file over MCP: `pip install mcp`, then `python server.py`.

A model wrote them, and here no sandbox holds them. Read them first.
"""

import runpy
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("tools", log_level="WARNING")
for file in sorted(Path(__file__).with_name("tools").glob("[!_]*.py")):
    server.add_tool(runpy.run_path(str(file))[file.stem])

if __name__ == "__main__":
    server.run()
