"""`evograft advise`."""

from pathlib import Path

import click

from evograft.cli.output import PATH, command_line, json_flag, put, put_json, run_argument, say
from evograft.core.errors import InputError
from evograft.ledger import advice
from evograft.ledger.folder import is_running


@click.command()
@run_argument
@click.argument("text", default="")
@click.option("--file", type=PATH, metavar="FILE", help="Add a file's text, such as code to try.")
@click.option("--replace", is_flag=True, help="Withdraw the earlier advice.")
@json_flag
def advise(run_dir: Path, text: str, file: Path | None, replace: bool, as_json: bool) -> None:
    """Give advice to the run of a program, for all its later prompts."""
    from evograft.dataloader import read_text

    text = f"{text}\n\n{read_text(file)}".strip() if file else text.strip()
    if not text and not replace:
        raise InputError("Give the advice in quotes, or with --file. --replace alone withdraws it.")
    standing, running = advice.advise(run_dir, text, replace=replace), is_running(run_dir)
    if as_json:
        put_json({"advice": standing, "running": running})
        return
    put(f"Every later prompt will show:\n{standing}" if standing else "No advice stands.")
    if not running:
        say(f"The run is not going now. To go on: {command_line('resume', run_dir)}")
