"""Prints what the commands say, with control characters escaped, and suggests the next command."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from evograft.agents import LLMAgent
from evograft.core.artifact import INSTRUCTIONS_FILE, METHOD_KEY
from evograft.core.paths import user_path
from evograft.core.prompts import split_examples
from evograft.core.secrets import redact
from evograft.core.serialization import dumps
from evograft.core.steps import SUSPECT_LABEL, Decision
from evograft.core.task import Task
from evograft.core.text import one_line
from evograft.engine.budget import CAPS
from evograft.engine.result import ARCHIVED, Result, SavedRun, escape_controls, is_audit
from evograft.search.edits.inherited import OLD_EDIT_KEPT


class _UserPath(click.Path):
    """A path with `~` expanded, which a shell does not do in `--to=~/a` or inside quotes."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(user_path(value), param, ctx)


PATH = _UserPath(path_type=Path)
run_argument = click.argument("run_dir", metavar="RUN", type=PATH)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print the output as JSON.")

_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def say(text: str) -> None:
    """Print progress or an error, on standard error."""
    print(escape_controls(text), file=sys.stderr, flush=True)


def put(text: str = "") -> None:
    print(escape_controls(text))


def put_diff(patch: str) -> None:
    for line in escape_controls(patch).split("\n"):
        click.secho(line, fg=_DIFF_COLOURS.get(line[:1]))


def put_json(value: Any) -> None:
    print(redact(dumps(value)))


def put_either(as_json: bool, fields: Any, text: str) -> None:
    if as_json:
        put_json(fields)
    else:
        put(text)


def command_line(verb: str, run_dir: Path, *more: str) -> str:
    return shlex.join(["evograft", verb, str(run_dir), *more])


def is_archived(decision: Decision) -> bool:
    """Whether a candidate only joined the population, unlike an earlier run's edit that stays."""
    return decision.kind == "kept" and decision.reason != OLD_EDIT_KEPT


def decision_line(decision: Decision) -> str:
    if decision.reason == SUSPECT_LABEL:
        row = f" in row {decision.tags['row']}" if "row" in decision.tags else ""
        return f"{decision.kind:<9} Suspect label{row}: {one_line(decision.summary, 110)}"
    number = "" if decision.edit is None else f"#{decision.edit} "
    why = f" ({decision.reason.replace('_', ' ')})" if decision.kind == "rejected" else ""
    measured = decision.effect is not None and decision.kind != "rejected"
    effect = f" [{decision.effect:+.3f}]" if measured else ""
    if decision.score is not None:
        effect = f" [{decision.score:.6g}]"
    kind = ARCHIVED if is_archived(decision) else decision.kind
    return f"{kind:<9} {number}{one_line(decision.summary, 110)}{why}{effect}"


def table(rows: list[tuple[str, str]], next_steps: Sequence[str] = ()) -> str:
    rows = [*rows, *(("Next", step) for step in next_steps)]
    return "\n".join(f"{name:<10} {value}" for name, value in rows)


def result_fields(result: Result) -> dict[str, Any]:
    derived: dict[str, Any] = {"outcomes": result.outcomes(), "metrics": result.metrics}
    derived["adapter"] = result.adapter and str(result.adapter)
    return {**vars(result), "run_dir": str(result.run_dir), **derived}


def next_steps(run: SavedRun) -> list[str]:
    if run.state == "finished" and run.result:
        return [next_command(run.result, run.command or {})]
    look = [command_line("diff", run.run_dir)] if run.best != run.start else []
    if not run.command:
        return look if run.state == "running" else [*look, "the same Python call again"]
    verbs = ("status", "cancel") if run.state == "running" else ("resume",)
    return [*look, *(command_line(verb, run.run_dir) for verb in verbs)]


def measured_above_start(result: Result) -> bool:
    """Whether the result did better: in score or, at no lower score, in a goal of the user's."""
    if result.verdict in ("improved", "no_worse", "no_baseline", "worse"):
        return result.verdict != "worse"
    if result.final and result.final.doubts:
        return False
    before, after = result.baseline_reward, result.final_reward
    if before is None or after is None or result.gain_interval is None:
        return False
    if (result.saving and result.saving.is_shown) or (result.must_pass and result.must_pass.fixed):
        return after >= before - 1e-9
    return (after - before) * (result.final.sign if result.final else 1) > 0


def measured_chat(result: Result, command: Mapping[str, Any] | None) -> Sequence[Mapping[str, str]]:
    """Return the chat that was measured, if its worked examples were turns of their own."""
    if result.layout:
        return result.layout.messages if result.layout.has_turns else ()
    # A run folder of format 1 has no layout, but its command shows whether `LLMAgent` answered.
    if not command or result.sandbox or any(map(command.get, ("run_cmd", "env", "mcp"))):
        return ()
    text = result.rendered
    if not isinstance(text, str) or not split_examples(text)[1]:
        return ()
    chat = LLMAgent.messages(text, Task("{input}", fields={command["prompt"]: "{input}"}), "user")
    return chat if len(chat) > 1 else ()


def next_command(result: Result, command: Mapping[str, Any]) -> str:
    if is_audit(result):
        return shlex.join(["evograft", "evolve", "DATA", "--labels", command.get("labels", "FILE")])
    is_calibrated = result.correction and result.correction.method == "calibration"
    if is_calibrated and result.verdict == "unclear":
        return command_line("audit", result.run_dir)
    if result.scores:
        if result.stop_reason in CAPS:
            cap = f"--{result.stop_reason.replace('_', '-')}"
            return command_line("resume", result.run_dir, cap, "MORE")
        is_whole = not any(each.unanswered for each in result.scores)
        return command_line("report" if is_whole else "resume", result.run_dir)
    if result.must_pass and result.must_pass.unchecked and command:
        return f"{command_line('resume', result.run_dir)}, with a higher budget"
    if result.verdict in ("unchanged", "worse"):
        return command_line("log", result.run_dir, "--all")
    if not measured_above_start(result):
        return command_line("report", result.run_dir)
    if result.adapter:
        return command_line("apply", result.run_dir, "--to", "adapter")
    if METHOD_KEY in result.artifact:
        return command_line("apply", result.run_dir, "--to", "agent.json")
    if measured_chat(result, command):
        return command_line("apply", result.run_dir, "--to", "chat.json")
    if INSTRUCTIONS_FILE in result.start and not (result.sandbox or command.get("is_folder")):
        return command_line("apply", result.run_dir, "--to", "agent")
    name = "program.py" if result.sandbox else "prompt.txt"
    target = () if command.get("start_file") else ("--to", name)
    return command_line("apply", result.run_dir, *target)
