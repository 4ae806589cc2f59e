"""Writes the page of options from the commands' help: `python -m tests.docs.options`."""

import re
from collections import defaultdict

import click

from evograft.cli.app import app
from evograft.cli.flags import DEFAULT_MARK
from tests.docs.pages import ROOT

PAGE = ROOT / "docs/reference/options.md"
RUNS = ["evolve", "eval", "program", "ml", "quant"]
OPENING = """\
<!-- Written by `python -m tests.docs.options`. To change it, edit the commands' help. -->

# Commands and options

This is what `evograft COMMAND --help` prints. [Terms](terms.md) explains the words, and
[the command line](commands.md) has exit statuses, JSON and `evograft.toml`. RUN is a run's folder.

## Commands

| Command | What it does |
|---|---|"""
OPTIONS = """
## Options

"All runs" stands for `evolve`, `eval`, `program`, `ml` and `quant`. On `resume`, an option that is
left out keeps its value. An option with several meanings has a row for each.

| Option | Commands | What it does | Default |
|---|---|---|---|"""


def format_row(*cells):
    """Flags are set as code. Pipes are escaped, since they would end a cell."""

    def format_cell(text):
        parts = text.split("`")
        parts[::2] = [re.sub(r"--[a-z][a-z-]*", r"`\g<0>`", each) for each in parts[::2]]
        return "`".join(parts).replace("|", r"\|")

    return f"| {' | '.join(map(format_cell, cells))} |"


def format_commands(names):
    if {*RUNS} <= {*names}:
        names = ["all runs", *(name for name in names if name not in RUNS)]
    return ", ".join(names)


def list_commands():
    for name, command in app.commands.items():
        arguments = command.collect_usage_pieces(click.Context(command))[1:]
        yield format_row(f"`{' '.join([name, *arguments])}`", command.get_short_help_str(200))


def list_options():
    """Yield a row for each meaning of each flag, by the flag's name."""
    takers, defaults = defaultdict(list), defaultdict(lambda: defaultdict(list))
    for name, command in app.commands.items():
        for option in (each for each in command.params if isinstance(each, click.Option)):
            spelling, _ = option.get_help_record(click.Context(command))
            text, _, default = option.help.partition(DEFAULT_MARK)
            takers[key := (option.opts[0], spelling, text)].append(name)
            if default:
                defaults[key][default.removesuffix(".")].append(name)
    for key in sorted(takers, key=lambda key: key[0]):
        shown = [
            f"{default} ({format_commands(names)})" if len(defaults[key]) > 1 else default
            for default, names in defaults[key].items()
        ]
        yield format_row(f"`{key[1]}`", format_commands(takers[key]), key[2], "; ".join(shown))


def render():
    return "\n".join([OPENING, *list_commands(), OPTIONS, *list_options(), ""])


if __name__ == "__main__":
    PAGE.write_text(render())
