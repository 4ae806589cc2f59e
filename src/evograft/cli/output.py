"""Everything that the commands print goes through here, as plain text and nothing more."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from evograft.core.paths import user_path
from evograft.core.secrets import redact
from evograft.core.serialization import dumps
from evograft.core.steps import SUSPECT_LABEL, Decision
from evograft.core.text import one_line
from evograft.engine.result import Result, escape_controls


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
    print(escape_controls(text), file=sys.stderr, flush=True)


def put(text: str = "") -> None:
    print(escape_controls(text))


def put_diff(patch: str) -> None:
    for line in escape_controls(patch).split("\n"):
        click.secho(line, fg=_DIFF_COLOURS.get(line[:1]))


def put_json(value: Any) -> None:
    print(redact(dumps(value)))


def command_line(verb: str, run_dir: Path, *more: str) -> str:
    return shlex.join(["evograft", verb, str(run_dir), *more])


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
    return f"{decision.kind:<9} {number}{one_line(decision.summary, 110)}{why}{effect}"


def table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{name:<10} {value}" for name, value in rows)


def result_fields(result: Result) -> dict[str, Any]:
    derived: dict[str, Any] = {"outcomes": result.outcomes(), "metrics": result.metrics}
    derived["adapter"] = result.adapter and str(result.adapter)
    return {**vars(result), "run_dir": str(result.run_dir), **derived}
