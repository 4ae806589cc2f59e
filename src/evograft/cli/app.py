"""The table of commands, and the exit status."""

from __future__ import annotations

import sys

import click

from evograft.cli import inspect
from evograft.cli.apply import apply
from evograft.cli.control import advise, cancel
from evograft.cli.demo import demo
from evograft.cli.doctor import doctor
from evograft.cli.evolve.command import evolve
from evograft.cli.init import init
from evograft.cli.inspect import report, status
from evograft.cli.methods import methods
from evograft.cli.output import say
from evograft.cli.program.command import program
from evograft.cli.program.ml import ml
from evograft.cli.program.quant import quant
from evograft.cli.resume import resume
from evograft.cli.serving import mcp
from evograft.core import VERSION
from evograft.core.errors import EvograftError, InputError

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
        inspect.log,
        inspect.diff,
        inspect.show,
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
