"""The side of a model-written function that is inside the sandbox. It holds no key or answer."""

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

DOOR = ".door"
WORLD = "\0world"  # among a function's arguments, it stands for the `World`


class ToolError(Exception):
    pass


class World:
    """All that the function can reach. Each tool is also a method of it."""

    def __init__(self, line: socket.socket, instructions: str, tools: Sequence[Any]) -> None:
        self.instructions, self.tools = instructions, tools
        self._line, self._lock = line.makefile("rw", encoding="ascii"), threading.Lock()

    def ask(self, prompt: str, temperature: float | None = None) -> str:
        return self._request("ask", str(prompt), temperature)

    def act(self, prompt: str) -> str:
        return self._request("act", str(prompt))

    def call(self, name: str, /, *values: Any, **named: Any) -> str:
        return self._request("call", name, values, named)

    def __getattr__(self, name: str) -> Callable[..., str]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *values, **named: self.call(name, *values, **named)

    def _request(self, *request: Any) -> str:
        with self._lock:
            print(json.dumps(request, allow_nan=False), file=self._line, flush=True)
            failed, text = json.loads(self._line.readline())
        if failed:
            raise ToolError(text)
        return str(text)


def main(
    file: str,
    name: str,
    values: Sequence[Any],
    named: Mapping[str, Any],
    facts: Sequence[Any],
    edits: bool,
) -> str:
    home, line = Path.cwd(), socket.socket(socket.AF_UNIX)
    line.connect(DOOR)
    world = World(line, *facts)
    sys.path.insert(0, str(home))
    try:
        function = _function(home / file, name)
        value = function(*(world if each == WORLD else each for each in values), **named)
        files = {
            path.relative_to(home).as_posix(): path.read_text("utf-8")
            for path in (home.rglob("*.py") if edits else ())
        }
        return json.dumps({"value": value, "files": files}, default=str)
    except BaseException as error:
        return json.dumps({"raised": _told(error, home)})


def _function(file: Path, name: str) -> Any:
    module = ModuleType(file.stem)
    module.__file__ = str(file)
    sys.modules.setdefault(file.stem, module)
    exec(compile(file.read_text("utf-8"), file, "exec", dont_inherit=True), vars(module))
    return getattr(module, name)


def _told(error: BaseException, home: Path) -> str:
    """With no trace of which cell it ran in, since a resume has to repeat the text."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if str(home) in f.filename]
    lines = [*traceback.format_list(frames[-10:]), *traceback.format_exception_only(error)]
    return "".join(lines).replace(f"{home}/", "").replace(f"{__name__}.", "").strip()
