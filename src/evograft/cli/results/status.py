"""`evograft status`."""

import time
from collections.abc import Iterator
from pathlib import Path

import click

from evograft.cli.output import json_flag, put, put_json, run_argument
from evograft.cli.results.inspecting import SUPERSEDED
from evograft.cli.results.onward import next_steps
from evograft.cli.wording import decision_line, result_fields, table
from evograft.engine.budget import CAPS
from evograft.engine.result import count_outcomes
from evograft.engine.stored import Stored, read_run
from evograft.engine.wording import fates, spend, summary
from evograft.ledger.folder import LOG

SHOWN_DECISIONS = 3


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
