"""`evograft log`, `diff` and `show`, of a run that is finished or not."""

import sys
from pathlib import Path

import click

from evograft.cli.output import json_flag, put, put_diff, put_json, run_argument, say
from evograft.cli.wording import decision_line
from evograft.core.errors import InputError
from evograft.core.merge import unified
from evograft.core.steps import SUSPECT_LABEL
from evograft.core.task import Task
from evograft.engine.stored import Stored, read_run
from evograft.ledger.weights import Weights

SUPERSEDED = "An extension of this run has not finished. This is its last measured result."
UNCONFIRMED = "This run has not finished. This is its best so far, and it is unconfirmed."


@click.command()
@run_argument
@click.option("--all", "everything", is_flag=True, help="Proposals that were not committed too.")
@json_flag
def log(run_dir: Path, everything: bool, as_json: bool) -> None:
    """List a run's decisions, with their evidence."""
    hidden = ("proposed",) if everything else ("proposed", "rejected", "kept", "noted")
    entries = [
        entry
        for entry in read_run(run_dir).history
        if entry.decision.kind not in hidden or entry.decision.reason == SUSPECT_LABEL
    ]
    if as_json:
        put_json({"history": [vars(e.decision) | {"calls": e.calls} for e in entries]})
        return
    for entry in entries:
        put(f"call {entry.calls:<6} {decision_line(entry.decision)}")
        for line in entry.decision.evidence.splitlines():
            put(f"{'':<22}{line}")
    if everything and not entries:
        put("No decision yet.")
    elif not everything and all(entry.decision.reason == SUSPECT_LABEL for entry in entries):
        put("No edit was committed. --all shows the rest.")


@click.command()
@run_argument
@json_flag
def diff(run_dir: Path, as_json: bool) -> None:
    """Show how the result differs from the start."""
    run = read_best(run_dir)
    patch = unified(run.start, run.best)
    if as_json:
        put_json({"diff": patch, "confirmed": run.result is not None})
    elif patch:
        put_diff(patch)
    else:
        say("It is the same as the start.")


@click.command()
@run_argument
@click.option("--messages", is_flag=True, help="As the JSON chat that was sent for each {input}.")
@json_flag
def show(run_dir: Path, messages: bool, as_json: bool) -> None:
    """Print the result."""
    run = read_best(run_dir)
    texts = run.best.harness
    if adapter := Weights(run_dir).of(run.best):
        say(f"This goes with the adapter in {adapter}.")
    rendered = run.result.rendered if run.result else dict(texts)
    if not isinstance(rendered, str) and len(texts) == 1:
        (rendered,) = texts.values()
    if messages and (run.is_folder or not isinstance(rendered, str)):
        raise InputError("--messages is for a run of one prompt. Leave it out to see this result.")
    if messages:
        from evograft.agents import LLMAgent

        put_json(LLMAgent.messages(rendered, Task("{input}")))
    elif as_json:
        put_json({"rendered": rendered, "artifact": run.best, "confirmed": run.result is not None})
    elif not isinstance(rendered, str):
        put("\n\n".join(f"[{key}]\n{text}" for key, text in texts.items()))
    elif sys.stdout.isatty():
        put(rendered)
    else:  # a file or a program gets the text exactly
        sys.stdout.buffer.write(rendered.encode(errors="replace"))


def read_best(run_dir: Path) -> Stored:
    run = read_run(run_dir)
    if run.state != "finished":
        say(SUPERSEDED if run.result else UNCONFIRMED)
    return run
