"""The commands that spend: `evolve`, `resume` and `demo`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import click

from evograft.api.blocking import block_on
from evograft.api.prepare import prepare
from evograft.cli.config import CONFIG_FLAG
from evograft.cli.output import (
    PATH,
    command_line,
    json_flag,
    put,
    put_diff,
    put_json,
    run_argument,
    say,
)
from evograft.cli.progress import showing
from evograft.cli.wording import result_fields, summary, table
from evograft.core.errors import EvograftError, InputError
from evograft.core.examples import apart
from evograft.core.merge import unified
from evograft.demos import tickets
from evograft.engine.result import Result
from evograft.engine.run import Run, execute
from evograft.engine.stored import read_run

_Command = TypeVar("_Command", bound=Callable[..., Any])
_SPEC = "openai:NAME, anthropic:NAME, local:HUB_ID_OR_FOLDER, claude-code or codex."


def _flag(name: str, shape: str, about: str, **more: Any) -> Callable[[_Command], _Command]:
    return click.option(f"--{name}", metavar=shape, help=about, show_default=True, **more)


def _changeable(command: _Command) -> _Command:
    """The flags that may change when a run is resumed."""
    for name, shape, kind, about in (
        ("workers", "N", int, "Calls in flight: 8, or 16 for a local model."),
        ("max-seconds", "S", float, "Cap on the run's time."),
        ("max-cost", "USD", float, "Cap on the run's cost."),
        ("max-tokens", "N", int, "Cap on the run's tokens."),
        ("max-calls", "N", int, "Cap on calls. With no cap or rounds, it is 600."),
        ("rounds", "N", int, "Stop after N x workers proposals."),
        ("price", "IN,OUT", str, "The model's USD per million tokens."),
        ("reply-tokens", "N", int, "The longest answer of the model."),
        ("reflector", "SPEC", str, "Another model to write the edits."),
    ):
        command = _flag(name, shape, about, type=kind)(command)
    return command


@click.command()
@click.argument("data")
@_flag("prompt", "COL", "The column of inputs.")
@_flag("gold", "COL", "The column of right answers.")
@_flag("group", "COL", "Rows that share its value stay on one side of the split.")
@_flag("sheet", "NAME", "The sheet of a workbook.")
@_flag("held-out", "FILE", "Your own sealed tasks.")
@_flag("held-out-frac", "SHARE", "The share to seal.", default=0.3)
@_flag("score", "NAME", "exact, contains, number, f1, choice, regex, json or judge.")
@_flag("start", "TEXT|FILE", "The first prompt.", default="You are a helpful assistant.")
@_flag("protect", "TEXT", "Text that no edit may touch. Repeatable.", multiple=True)
@_flag("goal", "TEXT", "What the prompt is for.")
@_flag("model", "SPEC", f"{_SPEC} A small local one by default.")
@_changeable
@click.option("--examples/--no-examples", default=True, help="Propose failed tasks as examples.")
@_flag("method", "NAME", "The search method.", default="default")
@_flag("executor", "NAME", "Where calls run.", default="threads")
@_flag("seed", "N", "For the split and the search.", default=0)
@click.option("--lockstep", is_flag=True, help="Slower, but repeatable.")
@_flag("run-dir", "DIR", "The run's folder. An existing one is resumed.", type=PATH)
@click.option("--dry-run", is_flag=True, help="Show the plan, and make no call.")
@_flag("config", "FILE", "Settings, in place of evograft.toml.", **CONFIG_FLAG)
@json_flag
def evolve(run_dir: Path | None, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Improve a prompt on a file of tasks.

    DATA is a CSV, TSV, JSON, JSON Lines or xlsx file.
    """
    from evograft.cli.job import Job, assemble, with_start_read
    from evograft.cli.preview import preview

    run, agent = assemble(with_start_read(Job(**flags)), run_dir, load=not dry_run)
    if dry_run:
        preview(run, agent, as_json)
    else:
        _finish(run, as_json)


@click.command()
@run_argument
@_changeable
@json_flag
def resume(run_dir: Path, as_json: bool, **flags: Any) -> None:
    """Go on with a stopped run, or extend a finished one.

    Caps are totals over all resumes.
    """
    from evograft.cli.job import Job, assemble

    if (command := read_run(run_dir).command) is None:
        raise InputError(
            f"{run_dir} was not started by `evograft evolve`, so its functions are not here. "
            "To resume it, make the same Python call again with that run_dir."
        )
    changed = {name: value for name, value in flags.items() if value is not None}
    _finish(assemble(Job(**command | changed), run_dir, load=True)[0], as_json)


@click.command()
@_flag("method", "NAME", "The search method.", default="default")
@_flag("run-dir", "DIR", "The run's folder.", type=PATH)
@json_flag
def demo(method: str, run_dir: Path | None, as_json: bool) -> None:
    """Run the real engine offline, with a simulated model."""
    run = prepare(**tickets.arguments(), method=method, run_dir=run_dir)
    say("The model in this demo is simulated. The engine, the ledger and the figures are real.")
    _finish(run, as_json, simulated=True)


def _finish(run: Run, as_json: bool, **more: Any) -> None:
    saved = f"The work so far is saved. To go on: {command_line('resume', run.run_dir)}"
    try:
        with showing(run.limits.max_calls, plan=bool(run.command)) as on_event:
            result = block_on(execute(replace(run, on_event=on_event)))
    except KeyboardInterrupt:
        say(f"Interrupted. {saved}")
        raise click.exceptions.Exit(130) from None
    except EvograftError as error:
        if hasattr(error, "__notes__"):  # it came once the run had begun
            error.__notes__ = [saved]
        raise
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
    if apart(result.rendered)[1]:
        chat = command_line("show", result.run_dir, "--messages")
        rows.append(("Note", f"The score is for this prompt sent as the chat in: {chat}"))
    put("\n" + table([*rows, ("Next", following)]))
