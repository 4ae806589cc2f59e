"""Flags that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from evograft.cli.output import PATH

Command = TypeVar("Command", bound=Callable[..., Any])
SPEC = "openai:NAME, anthropic:NAME, local:HUB_ID_OR_FOLDER, claude-code or codex."


def flag(name: str, shape: str, about: str, **more: Any) -> Callable[[Command], Command]:
    """`name` may be followed by a short form, as in "output -o"."""
    return click.option(*f"--{name}".split(), metavar=shape, help=about, show_default=True, **more)


def _with(command: Command, *flags: tuple[str, str, type, str]) -> Command:
    for name, shape, kind, about in reversed(flags):
        command = flag(name, shape, about, type=kind)(command)
    return command


def changeable(command: Command) -> Command:
    for option in (
        flag("ship", "PATH", "Copy it to a cluster's nodes. Repeatable.", multiple=True),
        flag("pool", "POOL.NAME=N", "Such as evaluations.cpus=4. Repeatable.", multiple=True),
        flag("executor", "NAME", "Where calls run: threads, or ray."),
    ):
        command = option(command)
    return _with(
        command,
        ("reflector", "SPEC", str, "Another model to write the edits."),
        ("reply-tokens", "N", int, "The longest answer of the model."),
        ("price", "IN,OUT", str, "The model's USD per million tokens."),
        ("max-calls", "N", int, "Cap on calls."),
        ("max-tokens", "N", int, "Cap on the run's tokens."),
        ("max-cost", "USD", float, "Cap on the run's cost."),
        ("max-seconds", "S", float, "Cap on the run's time."),
        ("workers", "N", int, "Calls in flight."),
    )


def for_tasks(command: Command) -> Command:
    return _with(command, ("rounds", "N", int, "Stop after N x workers proposals."))


def for_programs(command: Command) -> Command:
    return _with(
        _for_sandbox(command),
        ("iterations -i", "N", int, "Programs to ask the model for."),
        ("target-score -t", "X", float, "Stop once the best program reaches it."),
        ("patience", "N", int, "Stop after N iterations with no gain."),
        ("evaluators", "N", int, "Evaluations at once. Use 1 when timing."),
    )


def for_any_evaluator(command: Command) -> Command:
    """What every command that evolves a program takes."""
    options = (
        flag("goal", "TEXT", "What the program is for."),
        flag("repeats", "N", "Rechecks of a noisy winner.", default=3),
        click.option("--repair-start", is_flag=True, help="If the start fails, have it repaired."),
        flag("model", "SPEC", f"{SPEC} A small local one by default."),
        flag("api-base", "URL", "The server of every OpenAI-compatible model."),
        changeable,
        for_programs,
        click.option("--allow-network", is_flag=True, help="Let the sandbox use the network."),
        flag("sandbox", "LEVEL", "bubblewrap, landlock, seatbelt, or process for no confinement."),
        for_methods,
        click.option("--evolve-prompts", is_flag=True, help="Evolve guidance for the model too."),
        flag("seed", "N", "For the search.", type=int),
        click.option("--lockstep", is_flag=True, help="Slower, but repeatable."),
        flag("run-dir", "DIR", "The run's folder. An existing one is resumed.", type=PATH),
        click.option("--dry-run", is_flag=True, help="Evaluate the start, and make no call."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def for_methods(command: Command) -> Command:
    for option in (
        flag("embedder", "MODEL", "Searches the notes: a hub id, a folder, or none for keywords."),
        flag("notes", "PATH", "Notes, papers or an earlier run. Repeatable.", multiple=True),
        flag("setting", "NAME=VALUE", "One of the method's own. Repeatable.", multiple=True),
        flag("method", "NAME", "One that `evograft methods` lists."),
    ):
        command = option(command)
    return command


def _for_sandbox(command: Command) -> Command:
    for name, shape, about in (
        ("pass-env", "NAME", "Pass an environment variable to the sandbox."),
        ("allow-write", "PATH", "Let the sandbox write there."),
        ("allow-read", "PATH", "Let the sandbox read there."),
    ):
        command = flag(name, shape, f"{about} Repeatable.", multiple=True)(command)
    return _with(
        command,
        (
            "timeout",
            "S",
            float,
            "The time for one job in the sandbox: 300, or 30 for an agent's code.",
        ),
        ("memory", "MB", float, "The memory for one job in the sandbox: 4096."),
    )


def for_folders(command: Command) -> Command:
    for option in (
        click.option("--allow-network", is_flag=True, help="Let the sandbox use the network."),
        _for_sandbox,
        flag("sandbox", "LEVEL", "bubblewrap, landlock, seatbelt, or process for no confinement."),
        flag("frozen", "GLOB", "Files that are not shown or edited. Repeatable.", multiple=True),
        flag("score-cmd", "CMD", "Reads a task and its answer as JSON, and prints a reward."),
        flag("run-cmd", "CMD", "Reads a task in a copy of the start, and prints the answer."),
    ):
        command = option(command)
    return command
