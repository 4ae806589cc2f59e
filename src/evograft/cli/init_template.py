"""The text of a first `evograft.toml`."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from evograft.cli.evolve.job import DEFAULT_CALLS
from evograft.core.errors import InputError
from evograft.core.secrets import redact, remember_env_secrets

CASES = "cases.jsonl"


@dataclass(frozen=True)
class InitOptions:
    """The flags of `init`, and what it finds. `start_path` is set unless `start` is a text."""

    data: str | None = None
    start: str | None = None
    start_path: Path | None = None
    prompt: str | None = None
    gold: str | None = None
    sheet: str | None = None
    score: str | None = None
    goal: str | None = None
    model: str | None = None


def settings_text(project: InitOptions) -> str:
    start = project.start_path
    tasks = [
        "# The cases. 30% are sealed, and used only to measure the result.",
        _setting("data", _path(project.data or CASES)),
        *([_setting("sheet", project.sheet)] if project.sheet else []),
        _setting("prompt", project.prompt, "input"),
        _setting("gold", project.gold, "answer"),
        "# exact, contains, number, f1, choice, regex, json, or judge for a model's grade.",
        _setting("score", project.score, "exact"),
    ]
    what = [
        "# What to improve: a text, a file or a folder. And what it is for.",
        _setting("start", _path(start) if start else project.start, "prompt.md"),
        _setting("goal", project.goal, "Say in a sentence what a good answer does."),
    ]
    folder = [
        "# A command that runs in a copy of the folder, reads a case and prints the answer.",
        _setting("run_cmd", None, "python scripts/run.py"),
        "# In place of score: a command that reads a case and answer as JSON, and prints 0 to 1.",
        _setting("score_cmd", None, "python score.py"),
        "# Files that are never shown or edited.",
        '# frozen = ["tests", "LICENSE*"]',
    ]
    model = [
        "# openai:NAME, anthropic:NAME, local:HUB_ID_OR_FOLDER, claude-code or codex.",
        "# Without one, a small local model is used. Keys go in the environment, never here.",
        _setting("model", project.model, "openai:gpt-5-mini"),
    ]
    budget = [
        "# Hard caps, which include the final measurement. Cost is in US dollars.",
        f"max_calls = {DEFAULT_CALLS}",
        "# max_cost = 2.0",
    ]
    title = ["# Settings of `evograft evolve`. Each is a flag's name, and the flag wins."]
    blocks = [title, tasks, what, *([folder] if start and start.is_dir() else []), model, budget]
    return "\n\n".join(map("\n".join, blocks)) + "\n"


def create(name: str) -> TextIO:
    try:
        return Path(name).open("x", encoding="utf-8")
    except FileExistsError:
        raise InputError(f"{name} exists, and init overwrites nothing. Move it away.") from None
    except OSError as error:
        raise InputError(f"Cannot write {name} here. {error.strerror}.") from None


def _setting(name: str, value: str | None, example: str = "") -> str:
    if value is None:
        return f'# {name} = "{example}"'
    remember_env_secrets(os.environ)
    if redact(value) != value:
        raise InputError(f"The {name} holds a secret key, which would be saved. Take it out.")
    if value.encode(errors="replace").decode() != value:
        raise InputError(f"The {name}, {value!a:.80}, is not UTF-8 text. Rename or retype it.")
    # JSON's escapes are TOML's, but JSON lets the delete character through.
    return f"{name} = " + json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _path(path: str | Path) -> str:
    text = str(Path(path))
    return f"./{text}" if text.startswith("~") else text
