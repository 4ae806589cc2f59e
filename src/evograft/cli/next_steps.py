"""How a result may be used, and the commands that a user is most likely to want next."""

from collections.abc import Mapping, Sequence
from typing import Any

from evograft.cli.output import command_line
from evograft.core.artifact import INSTRUCTIONS_FILE, METHOD_KEY
from evograft.core.prompts import split_examples
from evograft.core.task import Task
from evograft.engine.result import Result, SavedRun


def next_steps(run: SavedRun) -> list[str]:
    if run.state == "finished" and run.result:
        return [after_result(run.result, run.command or {})]
    look = [command_line("diff", run.run_dir)] if run.best != run.start else []
    if not run.command:
        return look if run.state == "running" else [*look, "the same Python call again"]
    verbs = ("status", "cancel") if run.state == "running" else ("resume",)
    return [*look, *(command_line(verb, run.run_dir) for verb in verbs)]


def measured_above_start(result: Result) -> bool:
    if result.verdict in ("improved", "worse"):
        return result.verdict == "improved"
    before, after = result.baseline_reward, result.final_reward
    if before is None or after is None or result.gain_interval is None:
        return False
    return (after - before) * (result.final.sign if result.final else 1) > 0


def chat_of_turns(result: Result, command: Mapping[str, Any] | None) -> Sequence[Mapping[str, str]]:
    """The chat that was measured, if its worked examples were turns of their own."""
    if result.layout:
        return result.layout.messages if result.layout.has_turns else ()
    # A run folder of format 1 has no layout, but its command shows whether `LLMAgent` answered.
    if not command or result.sandbox or any(map(command.get, ("run_cmd", "env", "mcp"))):
        return ()
    text = result.rendered
    if not isinstance(text, str) or not split_examples(text)[1]:
        return ()
    from evograft.agents import LLMAgent

    chat = LLMAgent.messages(text, Task("{input}", fields={command["prompt"]: "{input}"}))
    return chat if len(chat) > 1 else ()


def after_result(result: Result, command: Mapping[str, Any]) -> str:
    if result.verdict in ("unchanged", "worse"):
        return command_line("log", result.run_dir, "--all")
    if not measured_above_start(result):
        return command_line("report", result.run_dir)
    if result.adapter:
        return command_line("apply", result.run_dir, "--to", "adapter")
    if METHOD_KEY in result.artifact:
        return command_line("apply", result.run_dir, "--to", "agent.json")
    if chat_of_turns(result, command):
        return command_line("apply", result.run_dir, "--to", "chat.json")
    if INSTRUCTIONS_FILE in result.start and not (result.sandbox or command.get("is_folder")):
        return command_line("apply", result.run_dir, "--to", "agent")
    name = "program.py" if result.sandbox else "prompt.txt"
    target = () if command.get("start_file") else ("--to", name)
    return command_line("apply", result.run_dir, *target)
