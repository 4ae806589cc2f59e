"""`evograft resume`."""

from pathlib import Path
from typing import Any

import click

from evograft.cli.detach import detachable
from evograft.cli.execute import finish
from evograft.cli.flags import changeable, flag, for_programs, for_tasks
from evograft.cli.output import (
    json_flag,
    run_argument,
)
from evograft.core.errors import InputError
from evograft.core.secrets import REDACTED
from evograft.engine.result import read_run


@click.command()
@run_argument
@flag("api-base", "URL", "The server's URL again, if it holds a key.")
@flag("mcp", "CMD|URL", "Each MCP server again, if one holds a key. Repeatable.", multiple=True)
@changeable
@for_tasks
@for_programs
@json_flag
@detachable
def resume(run_dir: Path, as_json: bool, **flags: Any) -> None:
    """Go on with a stopped run, or extend a finished one.

    Caps are totals over all resumes.
    """
    from evograft.cli.evolve.assembly import assemble
    from evograft.cli.evolve.job import EvolveFlags
    from evograft.cli.program.job import ProgramFlags, carry_out

    if (command := (run := read_run(run_dir)).command) is None:
        raise InputError(
            f"{run_dir} was not started from the command line, so its functions are not here. "
            "To resume it, make the same Python call again with that run_dir."
        )
    changed = {name: value for name, value in flags.items() if value not in (None, ())}
    if foreign := sorted(changed.keys() - command.keys()):
        raise InputError(f"--{foreign[0].replace('_', '-')} does not apply to this kind of run.")
    for name in ("api_base", "mcp"):
        if REDACTED in str(saved := (command | changed).get(name)):
            shown = saved if isinstance(saved, str) else ", ".join(saved or ())
            raise InputError(
                f"This run used {shown}, and its folder keeps no key. Give that again with its "
                f"key: add --{name.replace('_', '-')} to this command."
            )
    if "initial" in command:
        again = ProgramFlags(**command | changed)
        carry_out(again, run_dir, as_json, recorded_start=run.start)
    else:
        finish(assemble(EvolveFlags(**command | changed), run_dir, load=True)[0], as_json)
