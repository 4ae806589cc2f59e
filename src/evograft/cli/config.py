"""`evograft.toml`: the flags of a command, written down."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, get_args, get_type_hints

import typer

from evograft.core.errors import InputError, unknown_name
from evograft.dataloader import read_text

NAME = "evograft.toml"
MAX_CHARS = 2_000_000
_PATHS = ("data", "held_out", "start", "run_dir")
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def load_config(context: typer.Context, path: Path | None) -> Path | None:
    """Makes the file's values the defaults, so that a flag still wins."""
    if path is None and not Path(NAME).is_file():
        return None
    path = path or Path(NAME)
    flags = {
        flag.opts[0].lstrip("-").replace("-", "_"): flag
        for flag in context.command.params
        if flag.name != "config"
    }
    hints = get_type_hints(context.command.callback)
    defaults: dict[str, Any] = {}
    for key, value in _parsed(path).items():
        name = key.strip().lower().replace("-", "_")
        if name not in flags:
            raise InputError(f"{path}: {unknown_name('setting', key, flags)}")
        flag = flags[name]
        if flag.name in defaults:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        values = value if flag.multiple and isinstance(value, list) else [value]
        kind = _kind(hints[str(flag.name)])
        if not all(type(each) is kind or (type(each), kind) == (int, float) for each in values):
            raise InputError(f"{path}: {key} must be {_WANTED[kind]}, not {value!r:.60}.")
        if name in _PATHS and (name != "start" or os.path.isfile(path.parent / value)):
            value = str(path.parent / value)
        defaults[str(flag.name)] = values if flag.multiple else value
    context.default_map = defaults
    return path


def _kind(hint: Any) -> type:
    return next((kind for kind in (bool, int, float) if kind in (hint, *get_args(hint))), str)


def _parsed(path: Path) -> dict[str, Any]:
    import tomllib

    if len(text := read_text(path)) > MAX_CHARS:
        raise InputError(f"{path} is past the limit of {MAX_CHARS:,} characters for settings.")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Write each setting as name = "text" or name = 5, '
            "with straight quotes."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{path} holds a value that is too deep or too long. Flatten it."
        ) from None
