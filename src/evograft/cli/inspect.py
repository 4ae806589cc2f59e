"""The commands that read a run's folder: `status`, `log`, `diff`, `show`, `report` and `watch`."""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import click

from evograft.agents import LLMAgent
from evograft.build.prompt_format import ROLE_KEY
from evograft.cli.flags import flag
from evograft.cli.output import (
    PATH,
    decision_line,
    is_archived,
    json_flag,
    measured_chat,
    next_steps,
    put,
    put_diff,
    put_either,
    put_json,
    result_fields,
    run_argument,
    say,
    table,
)
from evograft.core.errors import InputError
from evograft.core.merge import format_diff
from evograft.core.prompts import PromptFormat
from evograft.core.secrets import remember_env_secrets
from evograft.core.steps import SUSPECT_LABEL
from evograft.core.task import Task
from evograft.core.templates import Template
from evograft.engine.budget import CAPS
from evograft.engine.result import (
    SavedRun,
    count_outcomes,
    format_outcomes,
    format_usage,
    read_run,
    refuse_audit,
    summary_rows,
)
from evograft.engine.result import as_json as json_text
from evograft.engine.resume import read_identity
from evograft.search.edits.inherited import OLD_EDIT_KEPT
from evograft.storage.folder import LOG, AdapterStore

SHOWN_DECISIONS = 3
SUPERSEDED = "An extension of this run has not finished. This is its last measured result."
UNCONFIRMED = "This run has not finished. This is its best so far, and it is unconfirmed."
as_text_flag = click.option(
    "--as-text", is_flag=True, help="Give one text, even if the result was measured as a chat."
)


@click.command()
@run_argument
@json_flag
def status(run_dir: Path, as_json: bool) -> None:
    """Show a run's state, its spend and its verdict."""
    run = read_run(run_dir)
    outcomes = count_outcomes(entry.decision for entry in run.history)
    final = run.result if run.state == "finished" else None
    log_file = str(run_dir / LOG) if (run_dir / LOG).is_file() else None
    steps = next_steps(run)
    if as_json:
        known = {"run_dir": str(run_dir), "usage": run.usage, "outcomes": outcomes}
        known |= {"accepted": count_accepted(run), "best_score": _best_score(run)}
        last = {"last_result": run.result and result_fields(run.result)}
        facts = result_fields(final) if final else known | last
        facts |= {"log": log_file, "next": steps}
        put_json({"state": run.state, "fault": run.fault, "limits": run.limits, **facts})
        return
    rows = summary_rows(final) if final else [*_so_far(run, outcomes)]
    rows += [("Log", log_file)] if log_file else []
    put(table([("State", run.state), *rows], steps))
    if run.result and not final:
        put(f"\n{SUPERSEDED}\n{table(summary_rows(run.result))}")


def _so_far(run: SavedRun, outcomes: dict[str, int]) -> Iterator[tuple[str, str]]:
    if run.state == "stopped":
        yield "Cause", run.fault or "interrupted"
    yield "Spend", format_usage(run.usage)
    if used := ", ".join(_shares(run)):
        yield "Budget", used
    if not run.is_eval:
        yield "Proposals", format_outcomes(outcomes)
    if (score := _best_score(run)) is not None:
        yield "Best", f"{score:.6g}, unconfirmed"
    decided = [entry for entry in run.history if entry.decision.kind != "proposed"]
    for entry in decided[-SHOWN_DECISIONS:]:
        yield time.strftime("%H:%M:%S", time.localtime(entry.time)), decision_line(entry.decision)


def _shares(run: SavedRun) -> Iterator[str]:
    for name in CAPS:
        cap, used = getattr(run.limits, name), getattr(run.usage, name.removeprefix("max_"))
        if cap and used is not None:
            yield f"{used / cap:.0%} of --{name.replace('_', '-')} {cap:,.12g}"
    if run.limits.iterations:
        yield f"--iterations {run.limits.iterations:,}"


def _best_score(run: SavedRun) -> float | None:
    """Return a program's best score so far. A prompt has none until the final evaluation."""
    decisions = [entry.decision for entry in run.history]
    moves = [each for each in decisions if each.kind in ("committed", "reverted")]
    leaders = moves or [each for each in decisions if each.edit is None and each.kind != "noted"]
    return leaders[-1].score if leaders else None


def count_accepted(run: SavedRun) -> int:
    return count_outcomes(entry.decision for entry in run.history).get("committed", 0)


@click.command()
@run_argument
@click.option("--all", "everything", is_flag=True, help="Also list the rejected proposals.")
@json_flag
def log(run_dir: Path, everything: bool, as_json: bool) -> None:
    """List a run's decisions, with their evidence."""
    hidden = ("proposed",) if everything else ("proposed", "rejected", "kept", "noted")
    history = read_run(run_dir).history
    entries = [
        entry
        for entry in history
        if entry.decision.kind not in hidden
        or entry.decision.reason in (SUSPECT_LABEL, OLD_EDIT_KEPT)
    ]
    latest = {entry.decision.edit: entry.decision for entry in history}
    undecided = [each for each in latest.values() if everything and each.kind == "proposed"]
    if as_json:
        listed = [vars(e.decision) | {"calls": e.calls} for e in entries]
        put_json({"history": listed, "undecided": [*map(vars, undecided)]})
        return
    for entry in entries:
        put(f"call {entry.calls:<6} {decision_line(entry.decision)}")
        for line in entry.decision.evidence.splitlines():
            put(f"{'':<22}{line}")
    if any(is_archived(entry.decision) for entry in entries):
        put("The search may build on an archived candidate. Only a committed one became the best.")
    if undecided:
        put("These are undecided, and not in the result. A longer run would go on testing them:")
        for each in undecided:
            put(f"{'':<12}{decision_line(each)}")
    elif everything and not entries:
        put("No decision yet.")
    elif not everything and all(entry.decision.reason == SUSPECT_LABEL for entry in entries):
        put("No edit was committed. --all shows the rest.")


@click.command()
@run_argument
@json_flag
def diff(run_dir: Path, as_json: bool) -> None:
    """Show how a run's result differs from the start."""
    run = read_best(run_dir)
    patch = format_diff(run.start, run.best)
    if as_json:
        put_json({"diff": patch, "confirmed": run.result is not None})
    elif patch:
        put_diff(patch)
    else:
        say("It is the same as the start.")


@click.command()
@run_argument
@click.option("--messages", is_flag=True, help="Print the chat that was sent, as JSON.")
@as_text_flag
@json_flag
def show(run_dir: Path, messages: bool, as_text: bool, as_json: bool) -> None:
    """Print a run's result."""
    run = read_best(run_dir)
    texts = run.best.harness
    if adapter := AdapterStore(run_dir).of(run.best):
        say(f"This goes with the adapter in {adapter}.")
    rendered = run.result.rendered if run.result else dict(texts)
    if not isinstance(rendered, str) and len(texts) == 1:
        (rendered,) = texts.values()
    chat = measured_chat(run.result, run.command) if run.result and not as_text else ()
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


def _messages(run: SavedRun, rendered: object) -> Sequence[Mapping[str, str]]:
    if run.result and run.result.layout and run.result.layout.messages:
        return run.result.layout.messages
    command = run.command or {}
    if run.is_folder or not isinstance(rendered, str) or "initial" in command:
        raise InputError("--messages is for a run of one prompt. Leave it out to see this result.")
    if any(map(command.get, ("run_cmd", "env", "mcp"))):
        raise InputError("This run sent no plain chat. Leave --messages out to see its result.")
    role = read_identity(run.run_dir).get(ROLE_KEY, "user")
    fields = {command["prompt"]: "{input}"} if command.get("prompt") else {}
    form = PromptFormat(Template(), role, frozenset(fields))  # it leaves other slots as they are
    return LLMAgent.messages(rendered, form.attach(Task("{input}", fields=fields)))


def read_best(run_dir: Path) -> SavedRun:
    refuse_audit(run := read_run(run_dir))
    if run.state != "finished":
        say(SUPERSEDED if run.result else UNCONFIRMED)
    return run


@click.command()
@run_argument
@click.option(
    "--output", type=PATH, metavar="FILE", help="The file to write. Default: RUN/report.html."
)
@json_flag
def report(run_dir: Path, output: Path | None, as_json: bool) -> None:
    """Write a run's evidence as one offline HTML file."""
    from evograft.report import write_report

    path = write_report(run_dir, output)
    put_either(as_json, {"report": str(path), "run_dir": str(run_dir)}, str(path))


@click.command()
@run_argument
@flag("port", "N", "The port. Default: a free one.", type=click.IntRange(0, 65_535), default=0)
@json_flag
def watch(run_dir: Path, port: int, as_json: bool) -> None:
    """Serve a run's report to a browser, and keep it up to date."""
    from evograft.report.live import ReportServer

    remember_env_secrets(os.environ)
    with ReportServer(run_dir, port) as server, suppress(KeyboardInterrupt):
        put_either(as_json, {"url": server.url, "run_dir": str(run_dir)}, server.url)
        sys.stdout.flush()
        say("Open that address in a browser. Ctrl-C ends this command, and not the run.")
        server.serve_forever()
