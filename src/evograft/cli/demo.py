"""`evograft demo`."""

from pathlib import Path

import click

from evograft.cli.execute import finish
from evograft.cli.flags import flag
from evograft.cli.output import (
    PATH,
    json_flag,
    say,
)
from evograft.demos import demo_of


@click.command()
@flag("method", "NAME", "One that `evograft methods` lists.", default="default")
@flag("run-dir", "DIR", "The run's folder.", type=PATH)
@json_flag
def demo(method: str, run_dir: Path | None, as_json: bool) -> None:
    """Try a method offline, with a simulated or tiny model."""
    run = demo_of(method, run_dir)
    say(run.caveats[0])
    finish(run, as_json, simulated=True)
