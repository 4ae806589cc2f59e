"""`evograft.toml`: the flags of a command, written down."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from evograft.cli.output import PATH, say
from evograft.core.errors import InputError, unknown_name
from evograft.core.paths import user_path

NAME = "evograft.toml"
YAML = (".yaml", ".yml")
OPENEVOLVE, FOLDER = "evograft.openevolve", "evograft.folder"  # keys of the context's `meta`
MAX_CHARS = 2_000_000
TEXT_SUFFIXES = (".md", ".txt", ".prompt", ".j2", ".jinja", ".json", ".yaml", ".yml", ".xml")
_PATHS = (
    "data", "held_out", "start", "run_dir", "initial", "output", "allow_read", "allow_write",
    "table", "predict", "prices", "notes", "ship",
)  # fmt: skip
_KINDS: dict[str, type] = {"boolean": bool, "integer": int, "float": float}
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def names_a_file(start: str, folder: Path) -> bool:
    """A start that only looks like a path is one too, lest a typo be paid for as the prompt."""
    return (
        (bool(start.strip()) and os.path.exists(folder / user_path(start)))
        or ("/" in start and len(start.split()) == 1)
        or ("\n" not in start and start.lower().endswith(TEXT_SUFFIXES))
    )


def base_of(flag: str) -> Path:
    """The folder that paths inside this flag's value are relative to."""
    context = click.get_current_context()
    from_file = context.get_parameter_source(flag) is ParameterSource.DEFAULT_MAP
    return Path(context.meta[FOLDER] if from_file else ".").resolve()


def load_settings(context: click.Context, _: click.Parameter | None, path: Path | None) -> None:
    """Makes the file's values the defaults, so that a flag still wins."""
    if path and path.suffix.lower() in YAML and context.command.name == "program":
        context.meta[OPENEVOLVE] = path
        return
    if path is None and not Path(NAME).is_file():
        return
    path = path or Path(NAME)
    flags = {
        flag.opts[0].lstrip("-").replace("-", "_"): flag
        for flag in context.command.params
        if flag.name != "config"
    }
    defaults: dict[str, Any] = {}
    for key, value in _parsed(path).items():
        name = key.strip().lower().replace("-", "_")
        if name not in flags:
            raise InputError(f"{path}: {unknown_name('setting', key, flags)}")
        flag = flags[name]
        if flag.name in defaults:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        if name == "setting" and isinstance(value, dict):
            value = [f"{each}={json.dumps(given, default=str)}" for each, given in value.items()]
        values = value if flag.multiple and isinstance(value, list) else [value]
        kind = _KINDS.get(flag.type.name, str)
        if not all(type(each) is kind or (type(each), kind) == (int, float) for each in values):
            raise InputError(f"{path}: {key} must be {_WANTED[kind]}, not {value!r:.60}.")
        if name in _PATHS and (name != "start" or names_a_file(value, path.parent)):
            values = [str(path.parent / user_path(each)) for each in values]
        defaults[str(flag.name)] = values if flag.multiple else values[0]
    context.default_map, context.meta[FOLDER] = defaults, path.parent
    say(f"Using the settings in {path}.")


CONFIG_FLAG = {"type": PATH, "is_eager": True, "expose_value": False, "callback": load_settings}


def settings_in(given: Iterable[str]) -> dict[str, Any]:
    """From `--setting NAME=VALUE`. A value is read as in TOML, or else as the text that it is."""
    import tomllib

    settings: dict[str, Any] = {}
    for each in given:
        name, equals, value = map(str.strip, each.partition("="))
        if not equals:
            raise InputError(f"--setting is like rounds=3, not {each!r:.60}.")
        try:
            found = tomllib.loads(f"value = {value}")["value"]
        except (ValueError, RecursionError):
            found = value
        settings[name.replace("-", "_")] = found
    return settings


def _parsed(path: Path) -> dict[str, Any]:
    import tomllib

    from evograft.dataloader import read_text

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
