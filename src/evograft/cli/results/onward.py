"""The commands that a user is most likely to want next."""

from collections.abc import Mapping
from typing import Any

from evograft.cli.output import command_line
from evograft.core.artifact import INSTRUCTIONS, RECIPE
from evograft.engine.result import Result
from evograft.engine.stored import Stored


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
