"""What an agent's episodes share: the sandbox, MCP servers and embeddings, started on use."""

from __future__ import annotations

import shlex
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evograft.agents.harness import LESSONS_SHOWN, FunctionInfo, Harness, RetrievalSettings
from evograft.core.chat import Tool, format_tool_result
from evograft.core.errors import InputError, missing_extra
from evograft.core.paths import FileDependency
from evograft.core.secrets import redact
from evograft.core.text import one_line, truncate
from evograft.sandbox.host import SandboxHost
from evograft.sandbox.settings import Sandbox

if TYPE_CHECKING:
    from evograft.agents.memory.mem0 import FactIndex

PATIENCE = 120.0  # seconds for one request
MOST_PAGES = 100

INDEXED_CHARS, QUERY_CHARS = 1_000, 20_000


@contextmanager
def connect_mcp_servers(servers: Sequence[Any]) -> Iterator[list[Tool]]:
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
    text = "\n".join(parts) or format_tool_result(result.structured_content)
    if result.is_error:
        raise ValueError(text)
    return text


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return one_line(str(error) or repr(error), 300)


class ToolRuntime:
    """`hidden` are the paths that hold answers or do the scoring."""

    def __init__(self, functions: Sequence[Tool], servers: Sequence[Any], sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.hidden: list[Path] = []
        self._functions, self._servers = functions, servers
        self._lock, self._held = threading.RLock(), ExitStack()
        self._host: SandboxHost | None = None
        self._served: list[Tool] | None = None
        self._shelves: dict[str, FactIndex] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy on a worker starts servers and a sandbox of its own."""
        return ToolRuntime, (self._functions, self._servers, self.sandbox), {"hidden": self.hidden}

    def file_dependencies(self) -> list[FileDependency]:
        return [FileDependency(Path(path), None, tuple(self.hidden)) for path in self.sandbox.read]

    @property
    def host(self) -> SandboxHost:
        with self._lock:
            if self._host is None:
                self._host = self._held.enter_context(SandboxHost(self.sandbox, self.hidden))
            return self._host

    @property
    def tools(self) -> list[Tool]:
        with self._lock:
            if self._served is None and self._servers:
                self._served = self._held.enter_context(connect_mcp_servers(self._servers))
            return [*self._functions, *(self._served or ())]

    def recall(self, harness: Harness, query: str) -> list[FunctionInfo]:
        """The functions and tools that a harness offers for this task."""
        every, rule = harness.functions | harness.tools, harness.retrieval
        if not rule or not every or (rule.threshold is None and len(every) <= rule.top):
            return [*every.values()]
        lines = {
            one_line(f"{name.replace('_', ' ')}: {each.about}", INDEXED_CHARS): each
            for name, each in every.items()
        }
        most, floor = (rule.top, -1.0) if rule.threshold is None else (len(lines), rule.threshold)
        shelf = self.shelf(rule)
        return [
            lines[line] for line in shelf.nearest("\n".join(lines), query, most, "paper", floor)
        ]

    def lessons(self, harness: Harness, query: str) -> list[str]:
        """Those of a harness's experience that are nearest to this task, nearest first."""
        if not harness.lessons:
            return []
        rule = harness.retrieval or RetrievalSettings(top=LESSONS_SHOWN)
        lines = "\n".join(harness.lessons)
        return self.shelf(rule).nearest(lines, truncate(query, QUERY_CHARS), rule.top, "paper")

    def shelf(self, rule: RetrievalSettings) -> FactIndex:
        from evograft.agents.memory.mem0 import FactIndex

        with self._lock:
            shelf = self._shelves.get(rule.embedder) or FactIndex(rule.embedder)
            self._shelves[rule.embedder] = shelf
        if rule.threshold is not None and not shelf.memory.embedder:
            raise InputError("A threshold needs an embedding model. Install the `memory` extra.")
        return shelf

    def close(self) -> None:
        with self._lock:
            self._host = self._served = None
            self._held.close()
