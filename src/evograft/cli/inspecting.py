"""The commands that only read a run, finished or not."""

import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from evograft.cli.output import command_line, json_flag, put, put_diff, put_json, run_argument, say
from evograft.cli.wording import decision_line, result_fields, table
from evograft.core.artifact import INSTRUCTIONS, RECIPE
from evograft.core.errors import InputError
from evograft.core.merge import unified
from evograft.core.task import Task
from evograft.engine.budget import CAPS
from evograft.engine.result import Result, count_outcomes
from evograft.engine.stored import Stored, read_run
from evograft.engine.wording import fates, spend, summary
from evograft.ledger.folder import LOG
from evograft.ledger.weights import Weights

SHOWN_DECISIONS = 3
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
    log_file = str(run_dir / LOG) if (run_dir / LOG).is_file() else None
    steps = next_steps(run)
    if as_json:
        known = {"run_dir": str(run_dir), "usage": run.usage, "outcomes": outcomes}
        known |= {"accepted": accepted(run), "best_score": _best_score(run)}
        last = {"last_result": run.result and result_fields(run.result)}
        facts = result_fields(final) if final else known | last
        facts |= {"log": log_file, "next": steps}
        put_json({"state": run.state, "fault": run.fault, "limits": run.limits, **facts})
        return
    rows = summary(final) if final else [*_so_far(run, outcomes)]
    rows += [("Log", log_file)] if log_file else []
    put(table([("State", run.state), *rows, *(("Next", step) for step in steps)]))
    if run.result and not final:
        put(f"\n{SUPERSEDED}\n{table(summary(run.result))}")


def _so_far(run: Stored, outcomes: dict[str, int]) -> Iterator[tuple[str, str]]:
    if run.state == "stopped":
        yield "Cause", run.fault or "interrupted"
    yield "Spend", spend(run.usage)
    if used := ", ".join(_shares(run)):
        yield "Budget", used
    yield "Proposals", fates(outcomes)
    if (score := _best_score(run)) is not None:
        yield "Best", f"{score:.6g}, unconfirmed"
    decided = [entry for entry in run.history if entry.decision.kind != "proposed"]
    for entry in decided[-SHOWN_DECISIONS:]:
        yield time.strftime("%H:%M:%S", time.localtime(entry.time)), decision_line(entry.decision)


def _shares(run: Stored) -> Iterator[str]:
    for name in CAPS:
        cap, used = getattr(run.limits, name), getattr(run.usage, name.removeprefix("max_"))
        if cap and used is not None:
            yield f"{used / cap:.0%} of --{name.replace('_', '-')} {cap:,.12g}"
    if run.limits.iterations:
        yield f"--iterations {run.limits.iterations:,}"


def _best_score(run: Stored) -> float | None:
    """A program's. A prompt has no honest score until the sealed tasks are measured."""
    decisions = [entry.decision for entry in run.history]
    moves = [each for each in decisions if each.kind in ("committed", "reverted")]
    leaders = moves or [each for each in decisions if each.edit is None and each.kind != "noted"]
    return leaders[-1].score if leaders else None


def accepted(run: Stored) -> int:
    return count_outcomes(entry.decision for entry in run.history).get("committed", 0)


def next_steps(run: Stored) -> list[str]:
    if run.state == "finished" and run.result:
        return [after_result(run.result, run.command or {})]
    look = [command_line("diff", run.run_dir)] if run.best != run.start else []
    if not run.command:
        return look if run.state == "running" else [*look, "the same Python call again"]
    verbs = ("status", "cancel") if run.state == "running" else ("resume",)
    return [*look, *(command_line(verb, run.run_dir) for verb in verbs)]


def after_result(result: Result, command: Mapping[str, Any]) -> str:
    if result.verdict in ("unchanged", "worse"):
        return command_line("log", result.run_dir, "--all")
    if result.adapter:
        return command_line("apply", result.run_dir, "--to", "adapter")
    if RECIPE in result.artifact:
        return command_line("apply", result.run_dir, "--to", "agent.json")
    if INSTRUCTIONS in result.start and not (result.sandbox or command.get("is_folder")):
        return command_line("apply", result.run_dir, "--to", "agent")
    name = "program.py" if result.sandbox else "prompt.txt"
    target = () if command.get("start_file") else ("--to", name)
    return command_line("apply", result.run_dir, *target)


@click.command()
@run_argument
@click.option("--all", "everything", is_flag=True, help="Proposals that were not committed too.")
@json_flag
def log(run_dir: Path, everything: bool, as_json: bool) -> None:
    """List a run's decisions, with their evidence."""
    hidden = ("proposed",) if everything else ("proposed", "rejected", "kept", "noted")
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
