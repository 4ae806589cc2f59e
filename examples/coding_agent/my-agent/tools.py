"""The agent's tools. Each is a function of strings, and its docstring is what the model reads."""

import inspect
import subprocess
from collections.abc import Callable

MAX_OUTPUT_CHARS = 10_000


def shell(command: str) -> str:
    """Run a shell command in the current folder, and return its output and exit status."""
    done = subprocess.run(
        command,
        shell=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=60,
        check=False,
    )
    return f"{done.stdout}[exit status {done.returncode}]"


TOOLS = [shell]


def describe_tool(tool: Callable[..., str]) -> dict:
    names = list(inspect.signature(tool).parameters)
    properties = {name: {"type": "string"} for name in names}
    schema = {"type": "object", "properties": properties, "required": names}
    function = {"name": tool.__name__, "description": tool.__doc__, "parameters": schema}
    return {"type": "function", "function": function}


def call_tool(name: str, arguments: dict[str, str]) -> str:
    tool = {each.__name__: each for each in TOOLS}[name]
    return tool(**arguments)[-MAX_OUTPUT_CHARS:]
