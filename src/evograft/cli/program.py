"""`evograft program`."""

from pathlib import Path
from typing import Any

import click

from evograft.cli.background import detachable
from evograft.cli.config import CONFIG_FLAG, OPENEVOLVE, base_of
from evograft.cli.flags import SPEC, changeable, flag, for_programs
from evograft.cli.output import PATH, json_flag

_LOG_LEVELS = click.Choice(["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], case_sensitive=False)


@click.command()
@click.argument("initial")
@click.argument("evaluator")
@flag("goal", "TEXT", "What the program is for.")
@flag("objective", "max:NAME|min:NAME", "Repeatable. The first decides.", multiple=True)
@flag("private", "NAME", "A metric that no prompt may show. Repeatable.", multiple=True)
@flag(
    "frozen", "GLOB", "Files of a folder that are not shown or edited. Repeatable.", multiple=True
)
@flag("threshold", "X", "The score that passes a stage. Repeatable.", type=float, multiple=True)
@flag("repeats", "N", "Rechecks of a noisy winner.", default=3)
@click.option("--repair-start", is_flag=True, help="If the start fails, have it repaired.")
@flag("model", "SPEC", f"{SPEC} A small local one by default.")
@flag("api-base", "URL", "The server of every OpenAI-compatible model.")
@changeable
@for_programs
@click.option("--allow-network", is_flag=True, help="Let the sandbox use the network.")
@flag("sandbox", "LEVEL", "bubblewrap requires that level, and process is the weaker one.")
@flag("method", "NAME", "default or openevolve, which a YAML config implies.")
@flag("executor", "NAME", "Where calls run.", default="threads")
@flag("seed", "N", "For the search.", type=int)
@click.option("--lockstep", is_flag=True, help="Slower, but repeatable.")
@flag("run-dir", "DIR", "The run's folder. An existing one is resumed.", type=PATH)
@click.option("--dry-run", is_flag=True, help="Evaluate the start and show the plan, with no call.")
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
    from evograft.cli.program_job import Flags, begin

    context = click.get_current_context()
    yaml = context.meta.get(OPENEVOLVE)
    flags = Flags(**given, base=str(base_of("evaluator")), yaml=yaml and str(yaml))
    begin(flags, run_dir, checkpoint, dry_run, as_json)
