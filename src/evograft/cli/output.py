"""Everything that the commands print goes through here, as plain text and nothing more."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from evograft.core.paths import user_path
from evograft.core.records import dumps
from evograft.core.secrets import redact
from evograft.engine.wording import harmless


class _UserPath(click.Path):
    """A shell leaves the `~` of `--to=~/a`, and of a quoted path, as it is."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(user_path(value), param, ctx)


PATH = _UserPath(path_type=Path)
run_argument = click.argument("run_dir", metavar="RUN", type=PATH)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")

_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def say(text: str) -> None:
    """Progress and errors, on standard error."""
    print(harmless(text), file=sys.stderr, flush=True)


def put(text: str = "") -> None:
    print(harmless(text))


def put_diff(patch: str) -> None:
    for line in harmless(patch).split("\n"):
        click.secho(line, fg=_DIFF_COLOURS.get(line[:1]))


def put_json(value: Any) -> None:
    print(redact(dumps(value)))


def command_line(verb: str, run_dir: Path, *more: str) -> str:
    return shlex.join(["evograft", verb, str(run_dir), *more])
