"""Everything that the commands print goes through here, as plain text and nothing more."""

from __future__ import annotations

import re
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from evograft.core.records import dumps
from evograft.core.secrets import redact

PATH = click.Path(path_type=Path)
run_argument = click.argument("run_dir", metavar="RUN", type=PATH)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def harmless(text: str) -> str:
    """Text from a model or a file must not be able to drive the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], redact(text).replace("\r\n", "\n"))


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
