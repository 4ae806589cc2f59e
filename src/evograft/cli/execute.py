"""A run under way: its progress, and detaching, advising, cancelling and resuming it."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import click

from evograft.api import block_on
from evograft.cli.detach import DetachedOutput, detached
from evograft.cli.next_steps import after_result
from evograft.cli.output import command_line, put, put_diff, put_json, result_fields, say, table
from evograft.cli.progress import showing
from evograft.core.errors import EvograftError
from evograft.core.merge import format_diff
from evograft.core.secrets import redact_url
from evograft.engine.result import Result, summary_rows
from evograft.engine.run import Event, Run, execute
from evograft.storage.folder import take_stop_request

GLANCE_EVERY = 0.05  # seconds between looks for a request to stop


class _CancelRequested(Exception):
    pass


def finish(
    run: Run,
    as_json: bool,
    *,
    quiet: bool = False,
    export: Callable[[Result], None] | None = None,
    **more: Any,
) -> None:
    saved = f"The work so far is saved. To go on: {command_line('resume', run.run_dir)}"
    run, background = replace(run, command=run.command and _without_keys(run.command)), detached()
    try:
        display = showing(run.limits.max_calls or run.limits.iterations, plan=bool(run.command))
        with nullcontext() if quiet else display as on_event:
            result = block_on(_attended(run, on_event, background))
    except (KeyboardInterrupt, _CancelRequested):
        say(f"Interrupted. {saved}")
        raise click.exceptions.Exit(130) from None
    except EvograftError as error:
        if hasattr(error, "__notes__"):  # it came once the run had begun
            error.__notes__ = [saved]
        raise
    if export:
        export(result)
    if background:
        background.release(run.run_dir)
    if as_json:
        put_json(result_fields(result) | more)
    else:
        _report(result, run.command or {})


def _without_keys(command: Mapping[str, Any]) -> dict[str, Any]:
    """The run's folder keeps the command, so `resume` asks again for a URL that holds a key."""
    saved = dict(command)
    if saved.get("api_base"):
        saved["api_base"] = redact_url(saved["api_base"])
    if saved.get("mcp"):
        saved["mcp"] = [*map(redact_url, saved["mcp"])]
    return saved


async def _attended(
    run: Run, display: Callable[[Event], None] | None, background: DetachedOutput | None
) -> Result:
    """Executes the run, minding `evograft cancel` and a launcher that waits for it to begin."""

    def on_event(event: Event) -> None:
        if background:
            background.notice(event)
        if display:
            display(event)

    work = asyncio.ensure_future(execute(replace(run, on_event=on_event)))
    try:
        while True:
            await asyncio.wait([work], timeout=GLANCE_EVERY)
            if work.done():
                return work.result()
            unknown = background and background.is_due() and not background.release(run.run_dir)
            if unknown or take_stop_request(run.run_dir):
                raise _CancelRequested
    finally:
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)


def _report(result: Result, command: Any) -> None:
    if patch := format_diff(result.start, result.artifact):
        put()
        put_diff(patch)
    put("\n" + table([*summary_rows(result), ("Next", after_result(result, command))]))
