"""The flags of `evograft program`."""

from pathlib import Path
from typing import Any

import click

from evograft.cli.detach import detachable
from evograft.cli.flags import flag, for_any_evaluator
from evograft.cli.flags.config import CONFIG_FLAG, OPENEVOLVE, base_of
from evograft.cli.output import PATH, json_flag

_LOG_LEVELS = click.Choice(["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], case_sensitive=False)


@click.command()
@click.argument("initial")
@click.argument("evaluator")
@flag("objective", "max:NAME|min:NAME", "Repeatable. The first decides.", multiple=True)
@flag("private", "NAME", "A metric that no prompt may show. Repeatable.", multiple=True)
@flag(
    "frozen", "GLOB", "Files of a folder that are not shown or edited. Repeatable.", multiple=True
)
@flag("threshold", "X", "The score that passes a stage. Repeatable.", type=float, multiple=True)
@for_any_evaluator
@flag("config -c", "FILE", "An evograft.toml, or OpenEvolve's config.yaml.", **CONFIG_FLAG)
@flag("output -o", "DIR", "Write best/ there, as OpenEvolve does.")
@flag("checkpoint", "DIR", "Go on with that run, for --iterations more.", type=PATH)
@flag("primary-model", "NAME", "Replaces the models of a config.yaml.")
@flag("secondary-model", "NAME", "Drawn a fifth as often as the first.")
@flag("log-level -l", "LEVEL", "WARNING or above hides progress.", type=_LOG_LEVELS)
@json_flag
@detachable
def program(
    run_dir: Path | None,
    checkpoint: Path | None,
    dry_run: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Improve a program against an evaluator.

    INITIAL is a file or a folder. EVALUATOR is a Python file with evaluate(path), or a command
    that is given the path and prints a JSON object.
    """
    from evograft.cli.program.job import ProgramFlags, begin

    context = click.get_current_context()
    yaml = context.meta.get(OPENEVOLVE)
    flags = ProgramFlags(**given, base=str(base_of("evaluator")), yaml=yaml and str(yaml))
    begin(flags, run_dir, dry_run, as_json, checkpoint)
