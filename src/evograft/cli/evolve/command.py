"""The flags of `evograft evolve`."""

from pathlib import Path
from typing import Any

import click

from evograft.cli.detach import detachable
from evograft.cli.execute import finish
from evograft.cli.flags import SPEC, changeable, flag, for_folders, for_tasks
from evograft.cli.flags.config import CONFIG_FLAG
from evograft.cli.output import (
    PATH,
    json_flag,
)


@click.command()
@click.argument("data", default="")
@flag("prompt", "COL", "The column of inputs.")
@flag("gold", "COL", "The column of right answers.")
@flag("group", "COL", "Rows that share its value stay on one side. Inferred, unless none.")
@flag("sheet", "NAME", "The sheet of a workbook.")
@flag("held-out", "FILE", "Your own sealed tasks.")
@flag("held-out-frac", "SHARE", "The share to seal.", default=0.3)
@flag("score", "NAME", "exact, contains, number, near, f1, choice, regex, json or judge.")
@flag("start", "TEXT|FILE|FOLDER", "What to improve.", default="You are a helpful assistant.")
@flag("protect", "TEXT", "Text that no edit may touch. Repeatable.", multiple=True)
@for_folders
@flag("env", "NAME|FILE", "An agent's environment: shop, crafting, website, gym:ID or FILE.py.")
@flag("mcp", "CMD|URL", "An MCP server whose tools the agent may use. Repeatable.", multiple=True)
@flag("max-steps", "N", "The agent's model calls for one task: 20.", type=int)
@flag("tool-calls", "HOW", "native or text. By default, native where the model has them.")
@flag("context", "NAME", "What the agent sees of its past: linear, thinking, clipping or memory.")
@flag("window", "N", "The most tokens in one of the agent's requests.", type=int)
@flag("goal", "TEXT", "What the prompt is for.")
@flag("model", "SPEC", f"{SPEC} A small local one by default.")
@changeable
@for_tasks
@click.option(
    "--examples/--no-examples",
    default=None,
    help="Propose failed tasks as examples.",
)
@flag("method", "NAME", "One that `evograft methods` lists.", default="default")
@flag("setting", "NAME=VALUE", "One of the method's own. Repeatable.", multiple=True)
@flag("solver", "NAME", "Answer every task with self-refine or reflexion.")
@flag("seed", "N", "For the split and the search.", default=0)
@click.option("--lockstep", is_flag=True, help="Slower, but repeatable.")
@flag("run-dir", "DIR", "The run's folder. An existing one is resumed.", type=PATH)
@click.option("--dry-run", is_flag=True, help="Show the plan, and make no call.")
@flag("config", "FILE", "Settings, in place of evograft.toml.", **CONFIG_FLAG)
@json_flag
@detachable
def evolve(run_dir: Path | None, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Improve a prompt, a folder or an agent on tasks.

    DATA is a CSV, TSV, JSON, JSON Lines or xlsx file. Without it, the tasks are those of --env.
    """
    from evograft.cli.evolve.assembly import assemble, with_start_read
    from evograft.cli.evolve.job import EvolveFlags
    from evograft.cli.evolve.preview import preview

    run, agent = assemble(with_start_read(EvolveFlags(**flags)), run_dir, load=not dry_run)
    if dry_run:
        preview(run, agent, as_json)
    else:
        finish(run, as_json)
