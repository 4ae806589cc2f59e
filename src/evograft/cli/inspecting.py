"""The commands that only read a run, finished or not."""

import sys
from pathlib import Path

import click

from evograft.cli.output import command_line, json_flag, put, put_diff, put_json, run_argument, say
from evograft.cli.wording import decision_line, fates, result_fields, spend, summary, table
from evograft.core.merge import unified
from evograft.core.task import Task
from evograft.engine.result import count_outcomes
from evograft.engine.stored import Stored, read_run

SUPERSEDED = "An extension of this run has not finished. This is its last measured result."
UNCONFIRMED = "This run has not finished. This is its best so far, and it is unconfirmed."


@click.command()
@run_argument
@json_flag
def status(run_dir: Path, as_json: bool) -> None:
    """Say where a run stands."""
    run = read_run(run_dir)
    outcomes = count_outcomes(entry.decision for entry in run.history)
    final = run.result if run.state == "finished" else None
    if as_json:
        known = {"run_dir": str(run_dir), "usage": run.usage, "outcomes": outcomes}
        last = {"last_result": run.result and result_fields(run.result)}
        facts = result_fields(final) if final else known | last
        put_json({"state": run.state, "fault": run.fault, "limits": run.limits, **facts})
        return
    rows = [("Spend", spend(run.usage)), ("Proposals", fates(outcomes))]
    if run.state == "stopped":
        again = command_line("resume", run_dir) if run.command else "the same Python call again"
        rows += [("Cause", run.fault or "interrupted"), ("Next", again)]
    put(table([("State", run.state), *(summary(final) if final else rows)]))
    if run.result and not final:
        put(f"\n{SUPERSEDED}\n{table(summary(run.result))}")


@click.command()
@run_argument
@click.option("--all", "everything", is_flag=True, help="Proposals that were not committed too.")
@json_flag
def log(run_dir: Path, everything: bool, as_json: bool) -> None:
    """List a run's decisions, with their evidence."""
    hidden = ("proposed",) if everything else ("proposed", "rejected", "kept")
    entries = [entry for entry in read_run(run_dir).history if entry.decision.kind not in hidden]
    if as_json:
        put_json({"history": [vars(e.decision) | {"calls": e.calls} for e in entries]})
        return
    for entry in entries:
        put(f"call {entry.calls:<6} {decision_line(entry.decision)}")
        for line in entry.decision.evidence.splitlines():
            put(f"{'':<22}{line}")
    if not entries:
        put("No decision yet." if everything else "No edit was committed. --all shows the rest.")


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
    texts = run.best
    rendered = run.result.rendered if run.result else dict(texts)
    if not isinstance(rendered, str) and len(texts) == 1:
        (rendered,) = texts.values()
    if messages:
        from evograft.agents import LLMAgent

        put_json(LLMAgent.messages(rendered, Task("{input}")))
    elif as_json:
        put_json({"rendered": rendered, "artifact": texts, "confirmed": run.result is not None})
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
