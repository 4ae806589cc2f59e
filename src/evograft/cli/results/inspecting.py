"""`evograft log`, `diff` and `show`, of a run that is finished or not."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from evograft.cli.output import json_flag, put, put_diff, put_json, run_argument, say
from evograft.cli.results.onward import chat_of_turns
from evograft.cli.wording import decision_line
from evograft.core.errors import InputError
from evograft.core.merge import unified
from evograft.core.steps import SUSPECT_LABEL
from evograft.core.task import Task
from evograft.engine.result import as_json as json_text
from evograft.engine.stored import Stored, read_run
from evograft.ledger.weights import Weights

SUPERSEDED = "An extension of this run has not finished. This is its last measured result."
UNCONFIRMED = "This run has not finished. This is its best so far, and it is unconfirmed."
as_text_flag = click.option(
    "--as-text", is_flag=True, help="As one text, even if it was measured as a chat."
)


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
@as_text_flag
@json_flag
def show(run_dir: Path, messages: bool, as_text: bool, as_json: bool) -> None:
    """Print the result."""
    run = read_best(run_dir)
    texts = run.best.harness
    if adapter := Weights(run_dir).of(run.best):
        say(f"This goes with the adapter in {adapter}.")
    rendered = run.result.rendered if run.result else dict(texts)
    if not isinstance(rendered, str) and len(texts) == 1:
        (rendered,) = texts.values()
    chat = chat_of_turns(run.result, run.command) if run.result and not as_text else ()
    if messages:
        put_json(_messages(run, rendered))
    elif as_json:
        fields = {"rendered": rendered, "artifact": run.best, "confirmed": run.result is not None}
        put_json(fields | ({"messages": chat} if chat else {}))
    elif chat and not adapter:
        _print_exactly(json_text(chat))
    elif not isinstance(rendered, str):
        put("\n\n".join(f"[{key}]\n{text}" for key, text in texts.items()))
    else:
        _print_exactly(rendered)


def _print_exactly(text: str) -> None:
    if sys.stdout.isatty():
        put(text)
    else:  # a file or a program gets the text exactly
        sys.stdout.buffer.write(text.encode(errors="replace"))


def _messages(run: Stored, rendered: object) -> Sequence[Mapping[str, str]]:
    from evograft.agents import LLMAgent

    if run.result and run.result.layout and run.result.layout.messages:
        return run.result.layout.messages
    command = run.command or {}
    if run.is_folder or not isinstance(rendered, str) or "initial" in command:
        raise InputError("--messages is for a run of one prompt. Leave it out to see this result.")
    if any(map(command.get, ("run_cmd", "env", "mcp"))):
        raise InputError("This run sent no plain chat. Leave --messages out to see its result.")
    fields = {command["prompt"]: "{input}"} if command.get("prompt") else {}
    return LLMAgent.messages(rendered, Task("{input}", fields=fields))


def read_best(run_dir: Path) -> Stored:
    run = read_run(run_dir)
    if run.state != "finished":
        say(SUPERSEDED if run.result else UNCONFIRMED)
    return run
