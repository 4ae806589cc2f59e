"""The table of commands, the two that concern no run, and the exit status."""

from __future__ import annotations

import io
import sys
import textwrap
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import click

from evograft.cli.apply import apply
from evograft.cli.audit import audit
from evograft.cli.background import advise, cancel
from evograft.cli.doctor import doctor
from evograft.cli.export import export
from evograft.cli.init import init
from evograft.cli.inspect import diff, log, report, show, status, watch
from evograft.cli.install import SKILL, install
from evograft.cli.output import json_flag, put, put_json, say
from evograft.cli.run import demo, evaluate, evolve, ml, program, quant, resume
from evograft.core import VERSION
from evograft.core.errors import EvograftError, InputError, missing_extra
from evograft.core.serialization import dumps
from evograft.methods.registry import METHODS, get_method, list_methods

WIDTH, INDENT = 100, " " * 11
_BRIEFLY = {"Evolves": "evolves", "On": "feedback", "When": "pick_when", "Shown": "evidence"}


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
        "evidence": method.evidence,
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
    """List the methods, with when to pick each and its evidence.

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
    if not name or name in METHODS:  # another package's method may need more than a demo has
        put(f"Try {'it' if name else 'one'} offline: evograft demo --method {name or 'NAME'}")


@click.command()
@click.option("--skill", is_flag=True, help="Only print the folder of the Agent Skill.")
def mcp(skill: bool) -> None:
    """Run the MCP server, on standard input and output."""
    if skill:
        put(str(SKILL))
        return
    if find_spec("mcp") is None:
        raise missing_extra("evograft mcp", "mcp")
    from evograft.integrations.mcp import server

    server([evolve, program, ml, quant], resume).run("stdio")


app = click.Group(
    "evograft",
    [
        evolve,
        evaluate,
        program,
        ml,
        quant,
        resume,
        demo,
        status,
        log,
        diff,
        show,
        apply,
        report,
        watch,
        export,
        audit,
        cancel,
        advise,
        methods,
        init,
        doctor,
        mcp,
        install,
    ],
    help="Improve a prompt or a program by measuring every edit, and report a score that is true.",
    epilog="Try `evograft demo` first. `evograft COMMAND --help` lists a command's options.",
    context_settings={"help_option_names": ["-h", "--help"]},
)

click.version_option(VERSION, prog_name="evograft")(app)


def run() -> None:
    """Exits with 0 when finished, 1 on a fault or a failed check, 2 on bad input, 130 on Ctrl-C."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a console may lack a character of the data
            stream.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(prog_name="evograft", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except click.Abort:  # Ctrl-C outside a run
        sys.exit(130)
    except EvograftError as error:
        say(f"Error: {error}")
        for note in getattr(error, "__notes__", ()):
            say(note)
        sys.exit(2 if isinstance(error, InputError) else 1)
