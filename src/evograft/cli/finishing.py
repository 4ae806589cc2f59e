"""Takes a run to its end, and says what came of it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import click

from evograft.api.blocking import block_on
from evograft.cli.output import command_line, put, put_diff, put_json, say
from evograft.cli.progress import showing
from evograft.cli.wording import result_fields, summary, table
from evograft.core.errors import EvograftError
from evograft.core.examples import apart
from evograft.core.merge import unified
from evograft.engine.result import Result
from evograft.engine.run import Run, execute


def finish(
    run: Run,
    as_json: bool,
    *,
    quiet: bool = False,
    export: Callable[[Result], None] | None = None,
    **more: Any,
) -> None:
    saved = f"The work so far is saved. To go on: {command_line('resume', run.run_dir)}"
    try:
        display = showing(run.limits.max_calls or run.limits.iterations, plan=bool(run.command))
        with nullcontext() if quiet else display as on_event:
            result = block_on(execute(replace(run, on_event=on_event)))
    except KeyboardInterrupt:
        say(f"Interrupted. {saved}")
        raise click.exceptions.Exit(130) from None
    except EvograftError as error:
        if hasattr(error, "__notes__"):  # it came once the run had begun
            error.__notes__ = [saved]
        raise
    if export:
        export(result)
    if as_json:
        put_json(result_fields(result) | more)
    else:
        _report(result, run.command or {})


def _report(result: Result, command: Any) -> None:
    if patch := unified(result.start, result.artifact):
        put()
        put_diff(patch)
    target = () if command.get("start_file") else ("--to", "prompt.txt")
    following = command_line("apply", result.run_dir, *target)
    if result.verdict in ("unchanged", "worse"):
        following = command_line("log", result.run_dir, "--all")
    rows = summary(result)
    if not result.sandbox and apart(result.rendered)[1]:
        chat = command_line("show", result.run_dir, "--messages")
        rows.append(("Note", f"The score is for this prompt sent as the chat in: {chat}"))
    put("\n" + table([*rows, ("Next", following)]))
