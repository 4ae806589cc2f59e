"""`evograft init`."""

from typing import Any

import click

from evograft.cli.flags import SPEC, flag


@click.command()
@click.argument("target", metavar="[DATA|FOLDER|PROMPT_FILE]", required=False)
@flag("start", "TEXT|FILE|FOLDER", "What to improve, when you name DATA.")
@flag("prompt", "COL", "The column of inputs.")
@flag("gold", "COL", "The column of right answers.")
@flag("sheet", "NAME", "The sheet of a workbook.")
@flag("score", "NAME", "exact, contains, number, f1, choice, regex, json or judge.")
@flag("goal", "TEXT", "What the prompt or folder is for.")
@flag("model", "SPEC", SPEC)
@flag("draft", "N", "Have --model draft N cases into cases.jsonl.", type=int)
@flag("sandbox", "LEVEL", "The level for a coding agent that drafts; process for no confinement.")
def init(target: str | None, draft: int | None, sandbox: str | None, **given: Any) -> None:
    """Write an evograft.toml for `evograft evolve`.

    Name a file of tasks, a skill or agent folder, or a prompt's file. With none, it looks in the
    current folder. No file is ever overwritten.
    """
    from evograft.cli.init_project import set_up
    from evograft.cli.init_template import InitOptions

    set_up(InitOptions(**given), target, draft, sandbox)
