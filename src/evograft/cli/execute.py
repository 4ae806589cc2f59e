"""Executes a run for a command: shows its progress, stops it on request, and prints its result."""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from evograft.api import block_on
from evograft.build import build
from evograft.cli.background import DetachedOutput, detached
from evograft.cli.export import export_finished_run
from evograft.cli.output import (
    command_line,
    decision_line,
    next_command,
    put,
    put_diff,
    put_json,
    result_fields,
    say,
    table,
)
from evograft.config import ProgramRunConfig, TaskRunConfig
from evograft.core.errors import EvograftError
from evograft.core.merge import format_diff
from evograft.core.steps import SUSPECT_LABEL
from evograft.engine.result import Result, escape_controls, format_usage, summary_rows
from evograft.engine.result_parts import check_rows
from evograft.engine.run import Event, Run, execute
from evograft.storage.folder import take_stop_request

if TYPE_CHECKING:
    from rich.console import RenderableType

POLL_SECONDS = 0.05  # between checks for a request to stop
LINE_EVERY = 10.0  # seconds between plain progress lines
PANEL_AFTER = 0.5  # seconds: a run that is over sooner has no use for a panel
SHOWN_DECISIONS = 6


class _CancelRequested(Exception):
    pass


def execute_config(
    config: TaskRunConfig | ProgramRunConfig,
    as_json: bool,
    dry_run: bool = False,
    *,
    quiet: bool = False,
    export: Callable[[Result], None] | None = None,
) -> None:
    """Build a run, and take it to its end. `export` is given the result before it is printed."""
    background, display = detached(), ProgressDisplay(show_plan=bool(config.command))

    def on_event(event: Event) -> None:
        if background:
            background.notice(event)
        if not quiet:
            display(event)

    run = build(replace(config, on_event=on_event), notify=say, load_models=not dry_run)
    if dry_run:
        from evograft.cli.dry_run import preview_eval, preview_program, preview_tasks

        on_tasks = preview_eval if run.variants else preview_tasks
        (on_tasks if isinstance(config, TaskRunConfig) else preview_program)(run, as_json)
        return
    saved = f"The work so far is saved. To go on: {command_line('resume', run.run_dir)}"
    try:
        with display.open(run.limits.max_calls or run.limits.iterations):
            result = block_on(_execute_until_cancelled(run, background))
    except (KeyboardInterrupt, _CancelRequested):
        say(f"Interrupted. {saved}")
        raise click.exceptions.Exit(130) from None
    except EvograftError as error:
        if hasattr(error, "__notes__"):  # it came once the run had begun
            from evograft.models.hosted import CHECK_THE_NAME

            again = f"The work so far is saved. Repeat the command with --run-dir {run.run_dir}"
            error.__notes__ = [again if CHECK_THE_NAME in str(error) else saved]
        raise
    if not (quiet or display.began):
        say("This run had finished, and none of its limits was raised. Its result stands.")
    if export:
        export(result)
    if background:
        background.release(run.run_dir)
    if as_json:
        put_json(result_fields(result) | ({"simulated": True} if config.demo_caveat else {}))
    else:
        if not run.variants and (patch := format_diff(result.start, result.artifact)):
            put()
            put_diff(patch)
        step = next_command(result, run.command or {})
        put("\n" + table(summary_rows(result), [step]))
    export_finished_run(run.run_dir)
    if result.passed is False:
        if as_json:
            say(table([*check_rows(result.scores, result.fail_under)]))
        raise click.exceptions.Exit(1)


async def _execute_until_cancelled(run: Run, background: DetachedOutput | None) -> Result:
    """Stop on `evograft cancel`, or if a detached run's launcher left before it learned of it."""
    work = asyncio.ensure_future(execute(run))
    try:
        while True:
            await asyncio.wait([work], timeout=POLL_SECONDS)
            if work.done():
                return work.result()
            orphaned = background and background.is_due() and not background.release(run.run_dir)
            if orphaned or take_stop_request(run.run_dir):
                raise _CancelRequested
    finally:
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)


class ProgressDisplay:
    """Shows a run's events: in a live panel on a terminal, and as plain lines anywhere else."""

    def __init__(self, show_plan: bool) -> None:
        self.began, self._show_plan = False, show_plan
        self._stack, self._has_panel = ExitStack(), False
        self._total: int | None = None
        self._due: float | None = None  # when to print the next line, or to open the panel
        self._event: Event | None = None
        self._decisions: deque[str] = deque(maxlen=SHOWN_DECISIONS)

    def open(self, total_calls: int | None) -> ExitStack:
        """Return a context at whose end the panel is taken down."""
        self._total = total_calls
        return self._stack

    def __call__(self, event: Event) -> None:
        self.began, self._event = True, event
        if event.kind == "started" and self._show_plan:
            say(f"{event.message}\nRun folder: {event.run_dir}")
        if event.kind == "notice":
            say(event.message)
        if event.decision and _is_first_evaluation(event):
            say(f"The start: {event.decision.evidence}")
        (self._update_panel if sys.stderr.isatty() else self._print_line)(event)

    def _print_line(self, event: Event) -> None:
        decision = event.decision
        is_news = decision and (
            decision.kind not in ("proposed", "noted") or decision.reason == SUSPECT_LABEL
        )
        if decision and is_news and not _is_first_evaluation(event):
            say(decision_line(decision))
        elif self._due is None or event.usage.seconds >= self._due:
            if self._due is not None:
                say(_describe_state(event))
            self._due = event.usage.seconds + LINE_EVERY

    def _update_panel(self, event: Event) -> None:
        if event.decision:
            self._decisions.append(escape_controls(decision_line(event.decision)))
        self._due = self._due or event.usage.seconds + PANEL_AFTER
        if not self._has_panel and event.usage.seconds >= self._due:
            from rich.console import Console
            from rich.live import Live

            self._has_panel = True
            self._stack.enter_context(Live(self, console=Console(stderr=True), transient=True))

    def __rich__(self) -> RenderableType:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        if self._event is None:
            return ""
        bar = ProgressBar(self._total, self._event.usage.calls, width=60)
        lines = [
            Text(line, "dim", no_wrap=True, overflow="ellipsis") for line in [*self._decisions]
        ]
        return Group(bar, Text(), Text(_describe_state(self._event), "bold"), *lines)


def _describe_state(event: Event) -> str:
    if event.score is None:
        score = "no score yet"
    elif event.usage.evaluations:
        score = f"best score {event.score:.6g}"
    else:
        score = f"recent score {event.score:.2f}"
    final = "evaluating afresh" if event.usage.evaluations else "measuring on sealed tasks"
    doing = final if event.sealing else score
    return f"{doing} | {format_usage(event.usage)} | {event.in_flight} in flight"


def _is_first_evaluation(event: Event) -> bool:
    """A program's first evaluation is always shown, since it tells if the evaluator is sound."""
    decision = event.decision
    return bool(decision and decision.edit is None and decision.kind in ("kept", "rejected"))
