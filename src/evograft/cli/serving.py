"""`evograft mcp`."""

from importlib.util import find_spec
from pathlib import Path

import click

from evograft.cli.evolve.command import evolve
from evograft.cli.output import put
from evograft.cli.program.command import program
from evograft.cli.program.ml import ml
from evograft.cli.program.quant import quant
from evograft.cli.resume import resume
from evograft.core.errors import missing_extra

SKILL = Path(__file__).parents[1] / "integrations" / "skills" / "evograft"


@click.command()
@click.option("--skill", is_flag=True, help="Print the folder of the agent skill, and do no more.")
def mcp(skill: bool) -> None:
    """Serve runs to a coding agent, by MCP over stdio."""
    if skill:
        put(str(SKILL))
        return
    if find_spec("mcp") is None:
        raise missing_extra("evograft mcp", "mcp")
    from evograft.integrations.mcp import server

    server([evolve, program, ml, quant], resume).run("stdio")
