"""The command that writes a run's report."""

from pathlib import Path

import click

from evograft.cli.output import PATH, json_flag, put, put_json, run_argument


@click.command()
@run_argument
@click.option("--output", type=PATH, metavar="FILE", help="By default, RUN/report.html.")
@json_flag
def report(run_dir: Path, output: Path | None, as_json: bool) -> None:
    """Write a run's evidence as one offline HTML file."""
    from evograft.report import write_report

    path = write_report(run_dir, output)
    if as_json:
        put_json({"report": str(path), "run_dir": str(run_dir)})
    else:
        put(str(path))
