"""From settings, with the keys of `evograft.toml`, to the arguments of a command."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import click

from evograft.core.errors import InputError, unknown_name

_OURS = ("json", "detach", "dry_run")  # the choice of tool sets these


def _parameters(command: click.Command) -> dict[str, click.Parameter]:
    named = {each.opts[0].lstrip("-").replace("-", "_"): each for each in command.params}
    return {name: each for name, each in named.items() if name not in _OURS}


def described(command: click.Command) -> str:
    """The command's help, and a line for each setting."""
    lines = [f"Settings of {command.name}. {' '.join((command.help or '').split())}"]
    for name, each in _parameters(command).items():
        if isinstance(each, click.Option):
            shape = "true or false" if each.is_flag else each.metavar
            lines.append(f"- {name} ({shape}): {each.help}")
        elif name != "run_dir":  # which is an argument of the tool
            lines.append(f"- {name}: {name.upper()} above.")
    return "\n".join(lines)


def normalised(settings: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in settings.items():
        if (name := key.strip().lower().replace("-", "_")) in found:
            raise InputError(f"The settings hold {name} twice. Keep one.")
        if value is not None:
            found[name] = value
    return found


def arguments(command: click.Command, settings: Mapping[str, Any]) -> list[str]:
    """A value is joined to its flag or follows `--`, so it cannot be taken for another flag."""
    known, given = _parameters(command), normalised(settings)
    if unknown := [name for name in given if name not in known]:
        raise unknown_name("setting", unknown[0], known)
    places = [name for name, each in known.items() if isinstance(each, click.Argument)]
    filled = [name for name in places if name in given]
    if filled != places[: len(filled)]:
        raise InputError(f"Give {' and '.join(places)} together.")
    flags = [
        flag
        for name, value in given.items()
        if isinstance(option := known[name], click.Option)
        for flag in _flags(name, option, value)
    ]
    return [*flags, "--", *(_text(name, given[name]) for name in filled)]


def _flags(name: str, option: click.Option, value: Any) -> Iterator[str]:
    if not option.is_flag:
        for each in value if option.multiple and isinstance(value, list) else [value]:
            yield f"{option.opts[0]}={_text(name, each)}"
    elif isinstance(value, bool):
        yield from (option.opts if value else option.secondary_opts)[:1]
    else:
        raise InputError(f"{name} must be true or false, not {value!r:.60}.")


def _text(name: str, value: Any) -> str:
    if type(value) not in (str, int, float):
        raise InputError(f"{name} must be a text or a number, not {value!r:.60}.")
    return str(value)
