"""Runs a model-written function inside the sandbox, where there is no key and no gold answer."""

from __future__ import annotations

import json
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

SOCKET_NAME = ".door"
WORLD = "\0world"  # among a function's arguments, it stands for the `World`
TOOLS_ONLY = "\0tools"  # and this for `WorldTools`


class ToolError(Exception):
    """A request to the host failed. Models see this name, and `World`'s, in tracebacks."""


class WorldTools:
    """A library function's only access to the outside. Each tool is a method of it."""

    def __init__(self, connection: socket.socket) -> None:
        self._stream, self._lock = connection.makefile("rw", encoding="ascii"), threading.Lock()

    def call(self, name: str, /, *values: Any, **named: Any) -> str:
        return self._request("call", name, values, named)

    def __getattr__(self, name: str) -> Callable[..., str]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *values, **named: self.call(name, *values, **named)

    def _request(self, *request: Any) -> str:
        with self._lock:
            print(json.dumps(request, allow_nan=False), file=self._stream, flush=True)
            failed, text = json.loads(self._stream.readline())
        if failed:
            raise ToolError(text)
        return str(text)


class World(WorldTools):
    """What an agent's code is given: the model and the tool loop, besides the tools."""

    def __init__(self, connection: socket.socket, instructions: str, tools: Sequence[Any]) -> None:
        super().__init__(connection)
        self.instructions, self.tools = instructions, tools

    def ask(self, prompt: str, temperature: float | None = None) -> str:
        return self._request("ask", str(prompt), temperature)

    def act(self, prompt: str) -> str:
        return self._request("act", str(prompt))


def main(
    file: str,
    name: str,
    values: Sequence[Any],
    named: Mapping[str, Any],
    world_arguments: Sequence[Any],
    return_files: bool,
    packages: Sequence[str],
) -> str:
    """Call the function `name` in `file`, and return its value or its traceback as JSON."""
    home, connection = Path.cwd(), socket.socket(socket.AF_UNIX)
    connection.connect(SOCKET_NAME)
    world = WorldTools(connection) if TOOLS_ONLY in values else World(connection, *world_arguments)
    sys.path[:0] = [*packages, str(home)]
    try:
        function = _load_function(home / file, name)
        value = function(*(world if v in (WORLD, TOOLS_ONLY) else v for v in values), **named)
        files = {
            path.relative_to(home).as_posix(): path.read_text("utf-8")
            for path in (home.rglob("*.py") if return_files else ())
        }
        return json.dumps({"value": value, "files": files}, default=str)
    except BaseException as error:
        return json.dumps({"raised": _format_error(error, home)})


def _load_function(file: Path, name: str) -> Any:
    module = ModuleType(file.stem)
    module.__file__ = str(file)
    sys.modules.setdefault(file.stem, module)
    exec(compile(file.read_text("utf-8"), file, "exec", dont_inherit=True), vars(module))
    return getattr(module, name)


def _format_error(error: BaseException, home: Path) -> str:
    """Format a traceback without the scratch folder's path, since a resume must repeat the text."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if str(home) in f.filename]
    lines = [*traceback.format_list(frames[-10:]), *traceback.format_exception_only(error)]
    return "".join(lines).replace(f"{home}/", "").replace(f"{__name__}.", "").strip()
