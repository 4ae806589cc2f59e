"""What an agent's episodes share: the sandbox, MCP servers and embeddings, started on use."""

from __future__ import annotations

import base64
import shlex
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evograft.agents.harness import (
    LESSONS_SHOWN,
    FunctionInfo,
    Harness,
    RetrievalSettings,
    pins_file,
    tool_file,
)
from evograft.agents.packages import install_pins, resolve_packages
from evograft.core.chat import Tool, format_tool_result
from evograft.core.errors import InputError, Rejected, RunStopped, missing_extra
from evograft.core.paths import FileDependency
from evograft.core.secrets import redact
from evograft.core.text import one_line, truncate
from evograft.core.tool_schemas import check_arguments
from evograft.sandbox.host import SandboxHost
from evograft.sandbox.settings import Sandbox

if TYPE_CHECKING:
    from evograft.agents.memory.mem0 import FactIndex

MCP_TIMEOUT = 120.0  # seconds for one request
MAX_TOOL_PAGES = 100
INDEXED_CHARS, QUERY_CHARS = 1_000, 20_000


class ToolRuntime:
    """Starts an agent's sandbox, MCP servers and embeddings on first use, and shares them.

    The sandbox cannot read the paths in `hidden`, which hold answers or do the scoring.
    """

    def __init__(self, functions: Sequence[Tool], servers: Sequence[Any], sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.hidden: list[Path] = []
        self._functions, self._servers = functions, servers
        self._lock, self._started = threading.RLock(), ExitStack()
        self._install_lock, self._resolve = threading.Lock(), cache(resolve_packages)
        self._hosts: dict[Path | None, SandboxHost] = {}  # by the folder of packages that they add
        self._mcp_tools: list[Tool] | None = None
        self._indexes: dict[str, FactIndex] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the settings alone. A copy on a worker starts its own servers and sandbox."""
        return ToolRuntime, (self._functions, self._servers, self.sandbox), {"hidden": self.hidden}

    def file_dependencies(self) -> list[FileDependency]:
        return [FileDependency(Path(path), None, tuple(self.hidden)) for path in self.sandbox.read]

    @property
    def host(self) -> SandboxHost:
        return self._get_host(None)

    def _get_host(self, packages: Path | None) -> SandboxHost:
        with self._lock:
            if packages not in self._hosts:
                host = SandboxHost(self.sandbox, self.hidden, packages)
                self._hosts[packages] = self._started.enter_context(host)
            return self._hosts[packages]

    def install(self, names: Sequence[str], constraints: str) -> tuple[str, Path]:
        """Return the versions that pip chooses for these packages, and their folder."""
        with self._install_lock:
            return (pins := self._resolve(tuple(names), constraints)), install_pins(pins)

    def call_tool(self, harness: Harness, name: str, arguments: Mapping[str, Any]) -> Any:
        """Return the value of a model-written tool, called in the sandbox with its packages."""
        packages = None
        if pins := harness.files.get(file := pins_file(name), "").strip():
            try:
                with self._install_lock:
                    packages = install_pins(pins)
            except Rejected as fault:  # a tool that cannot run here must not be scored as wrong
                raise RunStopped(f"The packages in {file} are missing: {fault.detail}.") from None
        host = self._get_host(packages)
        return host.call(harness.files, (tool_file(name), name), (), arguments).value

    @property
    def tools(self) -> list[Tool]:
        """The user's functions, and the tools of the MCP servers."""
        with self._lock:
            if self._mcp_tools is None and self._servers:
                self._mcp_tools = self._started.enter_context(connect_mcp_servers(self._servers))
            return [*self._functions, *(self._mcp_tools or ())]

    def select_functions(self, harness: Harness, query: str) -> list[FunctionInfo]:
        """Return the functions and tools that a harness offers for this query."""
        every, settings = harness.functions | harness.tools, harness.retrieval
        if not settings or not every or (settings.threshold is None and len(every) <= settings.top):
            return [*every.values()]
        lines = {
            one_line(f"{name.replace('_', ' ')}: {each.about}", INDEXED_CHARS): each
            for name, each in every.items()
        }
        k, floor = settings.top, -1.0
        if settings.threshold is not None:
            k, floor = len(lines), settings.threshold
        found = self.get_index(settings).nearest("\n".join(lines), query, k, "paper", floor)
        return [lines[line] for line in found]

    def lessons(self, harness: Harness, query: str) -> list[str]:
        """Return the harness's lessons that are nearest to this query, nearest first."""
        if not harness.lessons:
            return []
        settings = harness.retrieval or RetrievalSettings(top=LESSONS_SHOWN)
        lines = "\n".join(harness.lessons)
        return self.get_index(settings).nearest(
            lines, truncate(query, QUERY_CHARS), settings.top, "paper"
        )

    def get_index(self, settings: RetrievalSettings) -> FactIndex:
        """Return the index for these settings, or refuse settings that it cannot serve."""
        from evograft.agents.memory.mem0 import FactIndex

        with self._lock:
            index = self._indexes.get(settings.embedder) or FactIndex(settings.embedder)
            self._indexes[settings.embedder] = index
        if settings.threshold is not None and not index.memory.embedder:
            raise InputError("A threshold needs an embedding model. Install the `memory` extra.")
        return index

    def close(self) -> None:
        with self._lock:
            self._hosts, self._mcp_tools = {}, None
            self._started.close()


class McpServer:
    """The tools of an MCP server, which is started on first use, and runs until `close`.

    Args:
        server: A command, a URL, or anything else that the SDK's `Client` takes.

    Example:
        class Notes(Environment):
            def create(self, task):
                self.server = McpServer("python notes_server.py")

            def tools(self):
                return self.server.tools()

            def release(self):
                self.server.close()
    """

    def __init__(self, server: Any) -> None:
        self.server, self._runtime = server, ToolRuntime((), [server], Sandbox())

    def tools(self) -> list[Tool]:
        return self._runtime.tools

    def close(self) -> None:
        self._runtime.close()


@contextmanager
def connect_mcp_servers(servers: Sequence[Any]) -> Iterator[list[Tool]]:
    """Yield the servers' tools. Each is a command, a URL, or what the SDK's `Client` takes."""
    try:
        from anyio.from_thread import start_blocking_portal
        from mcp import Client
    except ImportError:
        raise missing_extra("An MCP server", "mcp") from None
    with start_blocking_portal() as portal, ExitStack() as clients:
        tools, fault = [], None
        for server in servers:
            try:
                client = Client(_client_target(server), read_timeout_seconds=MCP_TIMEOUT)
                clients.enter_context(portal.wrap_async_context_manager(client))
                for each in portal.call(_list_tools, client):
                    use = partial(portal.call, _call_tool, client, each.name, each.input_schema)
                    tools.append(Tool(each.name, each.description or "", each.input_schema, use))
            except Exception as error:  # the SDK's transports share no error class
                fault = f"The MCP server {server!r:.80} could not be used: {_root_cause(error)}"
                break
        if not fault:
            yield tools
    if fault:  # raised outside the `with`, where the SDK would wrap it in exception groups
        raise InputError(redact(fault))


def _client_target(server: Any) -> Any:
    from mcp import StdioServerParameters

    if not isinstance(server, str) or server.startswith(("http://", "https://")):
        return server
    command, *arguments = shlex.split(server)
    return StdioServerParameters(command=command, args=arguments)


async def _list_tools(client: Any) -> list[Any]:
    tools, cursor = [], None
    for _ in range(MAX_TOOL_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            break
    return tools


async def _call_tool(
    client: Any, name: str, schema: Mapping[str, Any], arguments: Mapping[str, Any]
) -> str:
    from mcp import MCPError
    from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT

    try:
        result = await client.call_tool(name, check_arguments(schema, arguments))
    except MCPError as error:
        if error.code not in (CONNECTION_CLOSED, REQUEST_TIMEOUT):
            raise ValueError(error.message) from None
        raise ConnectionError(f"The MCP server of {name} gave no answer: {error}") from None
    parts = map(_format_content, result.content)
    text = "\n".join(parts) or format_tool_result(result.structured_content)
    if result.is_error:
        raise ValueError(text)
    return text


def _format_content(part: Any) -> str:
    """Write one part of a tool's result as text. Binary data is named, and left out."""
    if part.type == "text":
        return str(part.text)
    if part.type == "resource_link":
        return f"[link {part.name}: {part.uri}] {part.description or ''}".rstrip()
    if part.type != "resource":
        return f"[{part.type}: {part.mime_type}, not shown]"
    resource = part.resource
    text, kind = getattr(resource, "text", None), resource.mime_type or "binary"
    if text is None and (kind.startswith("text/") or kind.endswith(("json", "xml", "yaml"))):
        text = base64.b64decode(resource.blob).decode(errors="replace")
    if text is None:
        return f"[resource {resource.uri}: {kind}, not shown]"
    return f"[resource {resource.uri}]\n{text}"


def _root_cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return one_line(str(error) or repr(error), 300)
