"""The adapter for the multi-turn categories of the Berkeley Function Calling Leaderboard."""

from __future__ import annotations

import json
import logging
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from evograft.core.chat import Tool
from evograft.core.errors import InputError, unknown_name
from evograft.core.paths import cache_folder
from evograft.core.secrets import redact_url
from evograft.core.task import Score, Task, column_value
from evograft.core.text import one_line
from evograft.environments.base import Environment

# The back ends and the checker import nothing else. BFCL's other dependencies are for its models.
PACKAGES = "bfcl-eval==2026.3.23", "mpmath==1.3.0"
CATEGORIES = "base", "miss_func", "miss_param", "long_context", "all"
CPU_SECONDS, MEMORY_BYTES = 5, 2**31  # for the calls of one episode
_TOO_COSTLY = f"The calls took more than {CPU_SECONDS} seconds of CPU time."


class BFCL(Environment):
    """BFCL multi-turn, with its own back ends and checker. A task's `id` column names its entry.

    Args:
        category: "base", "miss_func", "miss_param", "long_context" or "all".

    Example:
        ToolAgent(model, partial(BFCL, "miss_func"))
    """

    max_steps = 168  # for the longest entry; `create` sets each entry's own

    def __init__(self, category: str = "base") -> None:
        self._category = category.removeprefix("multi_turn").removeprefix("_") or "all"
        if self._category not in CATEGORIES:
            raise unknown_name("multi-turn category of BFCL", category, CATEGORIES)
        self._functions: list[tuple[int, dict[str, Any]]] = []
        self._turns: list[list[str]] = [[]]

    def tasks(self) -> list[Task]:
        return [
            Task(prompt, group=original, fields={"id": name})
            for name, prompt, original in _WORKER.ask_once("tasks")
            if self._category == "all" or self._category in name
        ]

    def create(self, task: Task) -> None:
        self._id = str(column_value(task, "id", "")).strip()
        self._connection = _WORKER.connect()
        if not (entry := _ask(self._connection, "describe", self._id)):
            self.release()
            raise InputError(
                f"BFCL has no entry {one_line(self._id)!r}. Give each task a column `id`, such as "
                "multi_turn_base_0, or name no file of tasks."
            )
        # A task that a method made up has an entry's state and tools, but not its user or gold.
        self._is_entry = task.prompt.split() == entry["messages"][0].split()
        self._messages = entry["messages"] if self._is_entry else [task.prompt]
        self._functions = [(turn * self._is_entry, each) for turn, each in entry["functions"]]
        self.max_steps = entry["steps"]

    def tools(self) -> list[Tool]:
        return [self._tool(each) for turn, each in self._functions if turn < len(self._turns)]

    def unlisted_tools(self) -> list[Tool]:
        return [self._tool(each) for turn, each in self._functions if turn >= len(self._turns)]

    def respond(self, message: str) -> str | None:
        if len(self._turns) == len(self._messages):
            return None
        self._turns.append([])
        return str(self._messages[len(self._turns) - 1])

    def evaluate(self, task: Task, answer: str) -> Score | None:
        if not self._is_entry:
            return None
        fault = _TOO_COSTLY if self.done else _WORKER.ask_once("check", self._id, self._turns)
        return Score(float(not fault), fault)

    def release(self) -> None:
        self._connection.close()

    def _tool(self, function: Mapping[str, Any]) -> Tool:
        name = function["name"]
        return Tool(
            name, function["description"], function["parameters"], partial(self._call, name)
        )

    def _call(self, name: str, arguments: Mapping[str, Any]) -> str:
        # BFCL gives this text to `eval`, so it holds only a known name, identifiers and literals.
        given = json.loads(json.dumps(dict(arguments)))
        is_valid = all(key.isascii() and key.isidentifier() for key in given)
        literals = ",".join(f"{key}={value!r}" for key, value in given.items())
        call = f"{name}({literals if is_valid else 'invalid_argument_name=None'})"
        self._turns[-1].append(call)
        try:
            return str(_ask(self._connection, "call", self._id, call))
        except ConnectionError:
            with _WORKER.connect() as fresh:
                _ask(fresh, "describe", self._id)
                try:
                    for each in chain(*self._turns):
                        _ask(fresh, "call", self._id, each)
                except ConnectionError:  # the same calls have ended two processes
                    self.done = True
                    raise ValueError(_TOO_COSTLY) from None
            raise


class BfclWorker:
    """Starts `bfcl_worker.py` when it is first needed. It ends with this process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def connect(self) -> Connection:
        """Return a connection to a new fork of the worker, which ends when that is closed."""
        ours, theirs = Pipe()
        with self._lock, theirs:
            if not self._process or self._process.poll() is not None:
                self._start()
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
        return ours

    def ask_once(self, *request: Any) -> Any:
        with self.connect() as connection:
            return _ask(connection, *request)

    def _start(self) -> None:
        script = Path(__file__).with_name("bfcl_worker.py")
        arguments = map(str, (script, install(), CPU_SECONDS, MEMORY_BYTES))
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", *arguments],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}},
                start_new_session=True,  # Ctrl-C lets a run finish the episodes in flight
            )


_WORKER = BfclWorker()


def _ask(connection: Connection, *request: Any) -> Any:
    try:
        connection.send(request)
        return connection.recv()
    except (EOFError, OSError):
        raise ConnectionError("BFCL's process ended with no answer.") from None


def install() -> Path:
    """Return the folder in the user's cache that holds BFCL, and fill it if it is not there."""
    folder = cache_folder(PACKAGES[0].replace("==", "-"))
    if (folder / "bfcl_eval").is_dir():
        return folder
    logging.getLogger("evograft").warning("Installing BFCL (20 MB) into %s, once.", folder)
    command = "pip", "install", "--no-deps", *PACKAGES, "--target"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            staged = Path(scratch, "packages")
            pip = sys.executable, "-m", *command, str(staged), "--no-compile", "--no-input"
            subprocess.run(pip, check=True, capture_output=True, text=True)
            with suppress(OSError):  # another process has installed it meanwhile
                staged.rename(folder)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = redact_url(one_line(str(getattr(error, "stderr", error))[-300:], 300))
        raise InputError(
            f"BFCL could not be installed: {cause}\nSet XDG_CACHE_HOME for another folder, or run "
            f"this with pip or uv pip: {shlex.join([*command, str(folder)])}"
        ) from None
    return folder
