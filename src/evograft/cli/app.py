"""The table of commands, and the exit status."""

from __future__ import annotations

import sys

import click

from evograft.cli.catalogue import methods
from evograft.cli.demo import demo
from evograft.cli.evolve.command import evolve
from evograft.cli.output import say
from evograft.cli.program.command import program
from evograft.cli.program.ml import ml
from evograft.cli.program.quant import quant
from evograft.cli.results import inspecting
from evograft.cli.results.applying import apply
from evograft.cli.results.report import report
from evograft.cli.results.status import status
from evograft.cli.running.advising import advise
from evograft.cli.running.cancelling import cancel
from evograft.cli.running.resuming import resume
from evograft.cli.serving import mcp
from evograft.cli.setup.doctor import doctor
from evograft.cli.setup.init import init
from evograft.core.errors import EvograftError, InputError
from evograft.core.version import VERSION

app = click.Group(
    "evograft",
    [
        evolve,
        program,
        ml,
        quant,
        resume,
        demo,
        status,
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
    context_settings={"help_option_names": ["-h", "--help"]},
)
click.version_option(VERSION, prog_name="evograft")(app)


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
