"""`evograft cancel`."""

from __future__ import annotations

import time
from pathlib import Path

import click

from evograft.cli.output import json_flag, put, put_json, run_argument
from evograft.cli.results.onward import next_steps
from evograft.cli.results.status import accepted
from evograft.cli.wording import table
from evograft.core.errors import EvograftError
from evograft.core.text import counted
from evograft.engine.stored import read_run
from evograft.engine.wording import spend
from evograft.ledger.folder import ask_to_stop, is_running

STOP_PATIENCE = 30.0  # seconds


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
    edits = counted(accepted(run), "accepted edit")
    rows = [("State", state), ("Saved", f"{edits}; {spend(run.usage)}")]
    put(table([*rows, *(("Next", step) for step in steps)]))


def _stop(run_dir: Path) -> None:
    deadline = time.monotonic() + STOP_PATIENCE
    ask_to_stop(run_dir)
    while is_running(run_dir):
        if time.monotonic() > deadline:
            raise EvograftError(
                f"{run_dir} was asked to stop, and has not after {STOP_PATIENCE:g} s. Its process "
                "may be suspended, or be a Python program: interrupt it there. Nothing is lost."
            )
        time.sleep(0.02)
