"""The table of commands, and the exit status."""

from __future__ import annotations

import sys

import click

from evograft.cli import inspecting, running
from evograft.cli.advising import advise
from evograft.cli.applying import apply
from evograft.cli.background import cancel
from evograft.cli.catalogue import methods
from evograft.cli.doctor import doctor
from evograft.cli.init import init
from evograft.cli.ml import ml
from evograft.cli.output import say
from evograft.cli.program import program
from evograft.cli.quant import quant
from evograft.cli.report import report
from evograft.cli.serving import mcp
from evograft.core.errors import EvograftError, InputError

app = click.Group(
    "evograft",
    [
        running.evolve,
        program,
        ml,
        quant,
        running.resume,
        running.demo,
        inspecting.status,
        inspecting.log,
        inspecting.diff,
        inspecting.show,
        apply,
        report,
        cancel,
        advise,
        methods,
        init,
        doctor,
        mcp,
    ],
    help="Improve a prompt or a program by measuring every edit, and report a score that is true.",
)


def run() -> None:
    """Exits with 0 when finished, 1 on a fault, 2 on bad usage or input, 130 when interrupted."""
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
