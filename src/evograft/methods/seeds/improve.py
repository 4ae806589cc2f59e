"""Edits the agent's own files, this one included."""

import re
from pathlib import Path
from typing import Any

HOW = (
    "Make that change to the files above. Give each file that you change in full, between a line "
    '<file name="NAME"> and a line </file>.'
)


def improve(request: str, world: Any) -> None:
    files = sorted(Path().rglob("*.py"))
    shown = "\n".join(f'<file name="{file}">\n{file.read_text()}</file>' for file in files)
    reply = world.ask(f"{shown}\n\n{request}\n\n{HOW}")
    for name, text in re.findall(r'(?ms)^<file name="(.+?)">\n(.*?)^</file>', reply):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(re.sub(r"\A```\w*\n|```\s*\Z", "", text))
