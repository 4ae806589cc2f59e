"""The tools of MCP servers, through the official SDK."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from evograft.core.errors import InputError, missing_extra
from evograft.core.secrets import redact
from evograft.core.text import one_line
from evograft.core.tools import Tool, result_text

PATIENCE = 120.0  # seconds for one request
MOST_PAGES = 100


@contextmanager
def connected(servers: Sequence[Any]) -> Iterator[list[Tool]]:
    """Each is a command, a URL, or anything else that the SDK's `Client` takes."""
    try:
        from anyio.from_thread import start_blocking_portal
        from mcp import Client
    except ImportError:
        raise missing_extra("An MCP server", "mcp") from None
    with start_blocking_portal() as portal, ExitStack() as held:
        tools, fault = [], None
        for server in servers:
            try:
                client = Client(_target(server), read_timeout_seconds=PATIENCE)
                held.enter_context(portal.wrap_async_context_manager(client))
                for each in portal.call(_listed, client):
                    use = partial(portal.call, _called, client, each.name)
                    tools.append(Tool(each.name, each.description or "", each.input_schema, use))
            except Exception as error:  # its transports share no error class
                fault = f"The MCP server {server!r:.80} could not be used: {_cause(error)}"
                break
        if not fault:
            yield tools
    if fault:  # out here, or the SDK would wrap it in groups
        raise InputError(redact(fault))


def _target(server: Any) -> Any:
    from mcp import StdioServerParameters

    if not isinstance(server, str) or server.startswith(("http://", "https://")):
        return server
    command, *arguments = shlex.split(server)
    return StdioServerParameters(command=command, args=arguments)


async def _listed(client: Any) -> list[Any]:
    tools, cursor = [], None
    for _ in range(MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            break
    return tools


async def _called(client: Any, name: str, arguments: Mapping[str, Any]) -> str:
    from mcp import MCPError
    from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT

    try:
        result = await client.call_tool(name, dict(arguments))
    except MCPError as error:
        if error.code not in (CONNECTION_CLOSED, REQUEST_TIMEOUT):
            raise ValueError(error.message) from None
        raise ConnectionError(f"The MCP server of {name} gave no answer: {error}") from None
    parts = (getattr(part, "text", f"[{part.type}]") for part in result.content)
    text = "\n".join(parts) or result_text(result.structured_content)
    if result.is_error:
        raise ValueError(text)
    return text


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return one_line(str(error) or repr(error), 300)
