"""The `evograft` command."""

from __future__ import annotations

import sys

import typer

from evograft.cli import inspecting, running
from evograft.cli.applying import apply
from evograft.cli.output import say
from evograft.core.errors import EvograftError, InputError

app = typer.Typer(
    help="Improve a prompt by measuring every edit, and report a score that is true.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    running.evolve,
    running.resume,
    running.demo,
    inspecting.status,
    inspecting.log,
    inspecting.diff,
    inspecting.show,
    apply,
):
    app.command()(command)


def main() -> None:
    """Exits with 0 when finished, 1 on a fault, 2 on bad usage or input, 130 when interrupted."""
    try:
        app(prog_name="evograft")
    except EvograftError as error:
        say(f"Error: {error}")
        for note in getattr(error, "__notes__", ()):
            say(note)
        sys.exit(2 if isinstance(error, InputError) else 1)
