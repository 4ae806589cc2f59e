"""`evograft advise`."""

from __future__ import annotations

import time
from pathlib import Path

import click

from evograft.cli.inspect import accepted
from evograft.cli.next_steps import next_steps
from evograft.cli.output import (
    PATH,
    command_line,
    json_flag,
    put,
    put_json,
    run_argument,
    say,
    table,
)
from evograft.core.errors import EvograftError, InputError
from evograft.core.text import format_count
from evograft.engine.result import format_usage, read_run
from evograft.storage import folder
from evograft.storage.folder import is_running, request_stop

STOP_PATIENCE = 30.0  # seconds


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
    standing, running = folder.advise(run_dir, text, replace=replace), is_running(run_dir)
    if as_json:
        put_json({"advice": standing, "running": running})
        return
    put(f"Every later prompt will show:\n{standing}" if standing else "No advice stands.")
    if not running:
        say(f"The run is not going now. To go on: {command_line('resume', run_dir)}")


@click.command()
@run_argument
@json_flag
def cancel(run_dir: Path, as_json: bool) -> None:
    """Stop a run as Ctrl-C does, so that it can be resumed."""
    run = read_run(run_dir)
    if was_running := run.state == "running":
        if run.command is None:
            raise EvograftError(
                f"{run_dir} is running inside another program, and was left alone. "
                "Interrupt that program, which saves the run."
            )
        _stop(run_dir)
        run = read_run(run_dir)
    cancelled, steps = was_running and run.state == "stopped", next_steps(run)
    if as_json:
        facts = {"state": run.state, "run_dir": str(run_dir), "usage": run.usage}
        put_json({"cancelled": cancelled, **facts, "accepted": accepted(run), "next": steps})
        return
    state = "cancelled" if cancelled else f"{run.state} already, so there was nothing to cancel"
    edits = format_count(accepted(run), "accepted edit")
    rows = [("State", state), ("Saved", f"{edits}; {format_usage(run.usage)}")]
    put(table([*rows, *(("Next", step) for step in steps)]))


def _stop(run_dir: Path) -> None:
    deadline = time.monotonic() + STOP_PATIENCE
    request_stop(run_dir)
    while is_running(run_dir):
        if time.monotonic() > deadline:
            raise EvograftError(
                f"{run_dir} was asked to stop, and has not after {STOP_PATIENCE:g} s. Its process "
                "may be suspended, or be a Python program: interrupt it there. Nothing is lost."
            )
        time.sleep(0.02)
