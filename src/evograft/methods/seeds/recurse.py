"""One step of an agent that changes itself as it runs. This file can be patched too."""

import contextlib
import importlib
import io
import re
from pathlib import Path
from typing import Any

HOW = """Choose your next actions. They are done in order. Put each tag on a line of its own.
<read name="FILE"/> shows one of your files.
<patch name="FILE"> and </patch>, around its whole new text, replace one. It takes effect at once.
<run> and </run>, around Python, run it with `agent` and `world`, and show what it prints.
<evaluate/> scores you on the validation tasks."""
ACTION = r'(?ms)^<(read|patch|run|evaluate)(?: name="(.+?)")? ?(?:/>|>\n(.*?)^</\1>)'


def improve(request: str, world: Any) -> str:
    files = ", ".join(sorted(map(str, Path().glob("*.py"))))
    reply = world.ask(f"{request}\n\nYour files: {files}\n\n{HOW}")
    seen = []
    for action, name, text in re.findall(ACTION, reply):
        try:
            seen.append(f"{action} {name}: {perform(action, name, text, world)}")
        except Exception as error:
            seen.append(f"{action} {name} failed: {error!r}")
    return "\n".join(seen) or "That reply held no action."


def perform(action: str, name: str, text: str, world: Any) -> str:
    if action == "read":
        return Path(name).read_text()
    if action == "patch":
        code = compile(text, name, "exec")
        known = Path(name).exists()
        exec(code, vars(importlib.import_module(Path(name).stem)) if known else {})
        Path(name).write_text(text)
        importlib.invalidate_caches()
        return "done"
    if action == "run":
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(text, {"agent": importlib.import_module("agent"), "world": world})
        return printed.getvalue()
    return str(world.evaluate())
