"""`evograft methods`."""

import textwrap
from collections.abc import Iterator
from typing import Any

import click

from evograft.cli.output import json_flag, put, put_json, say
from evograft.core.errors import InputError
from evograft.core.serialization import dumps
from evograft.methods.registry import get_method, list_methods

WIDTH, INDENT = 100, " " * 11
_BRIEFLY = {"Evolves": "evolves", "On": "feedback", "When": "pick_when"}


def _entry(name: str) -> dict[str, Any]:
    method = get_method(name)
    commands = {"evolve": method.on_tasks or method.on_agents, "program": method.on_programs}
    return {
        "name": name,
        "kind": method.kind,
        "evolves": method.evolves,
        "feedback": method.feedback,
        "pick_when": method.pick_when,
        "commands": [command for command, assemble in commands.items() if assemble],
        "fidelity": method.fidelity,
        "departures": method.departures,
        "settings": vars(method.settings()),
    }


def _entries() -> Iterator[dict[str, Any]]:
    for name in list_methods():
        try:
            yield _entry(name)
        except InputError as error:  # one broken package should not hide the rest
            say(f"Warning: {error}")


@click.command()
@click.argument("name", required=False)
@json_flag
def methods(name: str | None, as_json: bool) -> None:
    """List the methods, and when to pick each.

    With a NAME, show its settings, and where it departs from the published method.
    """
    entries = [_entry(name)] if name else [*_entries()]
    if as_json:
        put_json(entries)
        return
    for entry in entries:
        commands = " or ".join(f"evograft {command}" for command in entry["commands"])
        put(f"{entry['name']}: a {entry['kind']}, for {commands}")
        rows = [(title, entry[key]) for title, key in _BRIEFLY.items()]
        if name:
            settings = " ".join(f"{key}={dumps(value)}" for key, value in entry["settings"].items())
            rows += [("Fidelity", entry["fidelity"]), ("Settings", settings or "none")]
            rows += [("Departs", departure) for departure in entry["departures"]]
        for title, text in (row for row in rows if row[1]):
            put(textwrap.fill(f"  {title:<9}{text}", WIDTH, subsequent_indent=INDENT))
        put()
    put(f"Try {'it' if name else 'one'} offline: evograft demo --method {name or 'NAME'}")
