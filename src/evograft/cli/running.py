"""The commands that spend: `evolve`, `resume` and `demo`."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from evograft.agents import LLMAgent
from evograft.api.blocking import block_on
from evograft.api.prepare import prepare
from evograft.cli.config import load_config
from evograft.cli.job import DEFAULT_START, Job, assemble, with_start_read
from evograft.cli.output import JsonFlag, RunArgument, command_line, put, put_diff, put_json, say
from evograft.cli.progress import showing
from evograft.cli.wording import dollars, result_fields, summary, table
from evograft.core.chat import Request
from evograft.core.errors import EvograftError, InputError
from evograft.core.examples import apart
from evograft.core.merge import unified
from evograft.demos import tickets
from evograft.engine.plan import plan_of
from evograft.engine.result import Result
from evograft.engine.run import Run, execute
from evograft.engine.stored import read_run
from evograft.models import Model
from evograft.models.local import LocalModel
from evograft.scoring import SCORER_NAMES


def _text(name: str, about: str) -> Any:
    return Option(metavar=name, help=about, show_default=False)


Rounds = Annotated[int | None, _text("N", "Stop after N x workers proposals.")]
MaxCalls = Annotated[int | None, _text("N", "Cap on calls. With no cap or rounds, it is 600.")]
MaxTokens = Annotated[int | None, _text("N", "Cap on the run's tokens.")]
MaxCost = Annotated[float | None, _text("USD", "Cap on the run's cost.")]
MaxSeconds = Annotated[float | None, _text("S", "Cap on the run's time.")]
Workers = Annotated[int | None, _text("N", "Calls in flight: 8, or 16 for a local model.")]
Method = Annotated[str, _text("NAME", "The search method.")]
RunDir = Annotated[Path | None, _text("DIR", "The run's folder. An existing one is resumed.")]
_SPEC = "openai:NAME, anthropic:NAME, local:HUB_ID_OR_FOLDER, claude-code or codex."


def evolve(
    context: typer.Context,
    data: Annotated[str, Argument(help="A CSV, TSV, JSON, JSON Lines or xlsx file of tasks.")],
    prompt: Annotated[str | None, _text("COL", "The column of inputs.")] = None,
    gold: Annotated[str | None, _text("COL", "The column of right answers.")] = None,
    group: Annotated[str | None, _text("COL", "Rows that share it stay on one side.")] = None,
    sheet: Annotated[str | None, _text("NAME", "The sheet of a workbook.")] = None,
    held_out: Annotated[str | None, _text("FILE", "Your own sealed tasks.")] = None,
    held_out_frac: Annotated[float, Option(metavar="SHARE", help="The share to seal.")] = 0.3,
    score: Annotated[str | None, _text("NAME", ", ".join(SCORER_NAMES) + ".")] = None,
    start: Annotated[str, Option(metavar="TEXT|FILE", help="The first prompt.")] = DEFAULT_START,
    protect: Annotated[list[str] | None, _text("TEXT", "Text that no edit may touch.")] = None,
    goal: Annotated[str | None, _text("TEXT", "What the prompt is for.")] = None,
    model: Annotated[str | None, _text("SPEC", f"{_SPEC} A small local one by default.")] = None,
    reflector: Annotated[str | None, _text("SPEC", "Another model to write the edits.")] = None,
    reply_tokens: Annotated[int | None, _text("N", "The longest answer of the model.")] = None,
    price: Annotated[str | None, _text("IN,OUT", "The model's USD per million tokens.")] = None,
    examples: Annotated[bool, Option(help="Also propose failed tasks as examples.")] = True,
    method: Method = "default",
    workers: Workers = None,
    rounds: Rounds = None,
    max_calls: MaxCalls = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_seconds: MaxSeconds = None,
    executor: Annotated[str, _text("NAME", "Where calls run.")] = "threads",
    seed: Annotated[int, Option(metavar="N", help="For the split and the search.")] = 0,
    lockstep: Annotated[bool, Option("--lockstep", help="Slower, but repeatable.")] = False,
    run_dir: RunDir = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan, and make no call.")] = False,
    config: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Settings. By default evograft.toml, if there is one here.",
            is_eager=True,
            callback=load_config,
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Improve a prompt on a file of tasks."""
    if config:
        say(f"Using the settings in {config}.")
    names = {field.name for field in fields(Job)}
    job = Job(**{name: value for name, value in context.params.items() if name in names})
    run, agent = assemble(with_start_read(job), run_dir, load=not dry_run)
    if dry_run:
        _preview(run, agent, as_json)
    else:
        _finish(run, as_json)


def resume(
    context: typer.Context,
    run_dir: RunArgument,
    rounds: Rounds = None,
    max_calls: MaxCalls = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_seconds: MaxSeconds = None,
    workers: Workers = None,
    as_json: JsonFlag = False,
) -> None:
    """Go on with a stopped run, or extend a finished one. Caps are totals over all resumes."""
    if (command := read_run(run_dir).command) is None:
        raise InputError(
            f"{run_dir} was not started by `evograft evolve`, so its functions are not here. "
            "To resume it, make the same Python call again with that run_dir."
        )
    raised = {k: v for k, v in context.params.items() if k in command and v is not None}
    _finish(assemble(Job(**command | raised), run_dir, load=True)[0], as_json)


def demo(method: Method = "default", run_dir: RunDir = None, as_json: JsonFlag = False) -> None:
    """Run the real engine on a small offline problem, with a simulated model."""
    run = prepare(**tickets.arguments(), method=method, run_dir=run_dir)
    say("The model in this demo is simulated. The engine, the ledger and the figures are real.")
    _finish(run, as_json, simulated=True)


def _finish(run: Run, as_json: bool, **more: Any) -> None:
    saved = f"The work so far is saved. To go on: {command_line('resume', run.run_dir)}"
    try:
        with showing(run.limits.max_calls) as on_event:
            result = block_on(execute(replace(run, on_event=on_event)))
    except KeyboardInterrupt:
        say(f"Interrupted. {saved}")
        raise typer.Exit(130) from None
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


def _preview(run: Run, agent: LLMAgent, as_json: bool) -> None:
    plan, model = plan_of(run.split, run.limits), agent.model
    messages = agent.messages(run.render(run.start), run.split.unsealed[0])
    prompt = "\n\n".join(message["content"] for message in messages)
    cost: float | None = 0.0
    if isinstance(model, Model) and not isinstance(model, LocalModel):
        cost = model.worst_case(Request(tuple(messages))).cost
    if as_json:
        put_json({"plan": plan, "limits": run.limits, "prompt": prompt, "max_prompt_cost": cost})
        return
    price = "has no known price (--price)" if cost is None else f"costs at most {dollars(cost)}"
    put(f"{plan}\nNo call was made. A first prompt, which {price}:\n\n{prompt}")
