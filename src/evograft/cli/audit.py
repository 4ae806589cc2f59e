"""The `audit` command: compares a judge with labels, or corrects a run by them."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from evograft.auditing import AUDIT_OPTIONS, apply_labels, write_label_sheet
from evograft.cli.execute import execute_config
from evograft.cli.flags import (
    base_folder,
    config_flags,
    flag,
    load_settings,
    make_task_config,
    run_dir_flag,
    settings_flag,
)
from evograft.cli.output import (
    PATH,
    command_line,
    json_flag,
    next_command,
    put,
    put_either,
    put_json,
    result_fields,
    table,
)
from evograft.cli.run import evolve
from evograft.config import DEFAULT_LABELS, TaskRunConfig, flag_name
from evograft.core.errors import InputError
from evograft.engine.result import SHOWN_LABELS, read_run, summary_rows
from evograft.engine.result_parts import audit_rows

_FLAGS = {flag_name(each) for each, _ in TaskRunConfig.options() if each.name in AUDIT_OPTIONS}
_OF_FILE = {*_FLAGS, "answer_column", "label_column", "run_dir"}


def _load_grading(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    """Take the grading from the settings of `evolve`, without the columns of its tasks' file."""
    load_settings(inner := click.Context(evolve, context), None, path)
    names = _FLAGS - {"prompt", "gold", "sheet"}
    context.default_map = {k: v for k, v in (inner.default_map or {}).items() if k in names}


@click.command()
@click.argument("source", metavar="LABELS|RUN", type=PATH)
@flag("labels", "FILE", "For a RUN: the sheet, once you have filled it in.", type=PATH)
@flag("count", "N", f"For a RUN: how many answers to draw. Default: {DEFAULT_LABELS}.", type=int)
@flag("output", "FILE", "For a RUN: the sheet to write. Default: RUN/labels.csv.", type=PATH)
@click.option(
    "--answer", "answer_column", metavar="COL", help="The column of answers. Default: inferred."
)
@click.option(
    "--label", "label_column", metavar="COL", help="The column of labels. Default: inferred."
)
@config_flags(
    TaskRunConfig, leave_out={each.name for each, _ in TaskRunConfig.options()} - {*AUDIT_OPTIONS}
)
@settings_flag(load=_load_grading)
@run_dir_flag
@json_flag
def audit(source: Path, as_json: bool, **flags: Any) -> None:
    """Compare a judge with your labels, or correct a run by them.

    LABELS is a file with an input, an answer and your label in each row. For a RUN, this writes a
    sheet of its sealed answers, without scores. Label them, and give the sheet back with --labels.
    """
    origin = click.get_current_context().get_parameter_source
    typed = {name for name in flags if origin(name) is ParameterSource.COMMANDLINE}
    allowed, use = _OF_FILE, "with a file of labels"
    if source.is_dir():
        allowed, use = {"count", "output"}, "in drawing a run's sheet, which makes no call"
        if "labels" in typed:
            allowed, use = {"labels"}, "in giving a sheet back"
    for name in sorted(typed - allowed):
        name = name.removesuffix("_column").replace("_", "-")
        raise InputError(f"--{name} has no effect {use}. Leave it out.")
    if not source.is_dir():
        given = {name: flags[name] for name in _OF_FILE}
        run_dir = given.pop("run_dir")
        given |= {"labels": source, "is_audit": True, "score_base": str(base_folder("score_cmd"))}
        execute_config(make_task_config(given, run_dir), as_json)
    elif "labels" in typed:
        _correct(source, flags["labels"], as_json)
    else:
        count = DEFAULT_LABELS if flags["count"] is None else flags["count"]
        _draw(source, flags["output"], count, as_json)


def _draw(run_dir: Path, output: Path | None, count: int, as_json: bool) -> None:
    sheet = write_label_sheet(run_dir, output, count=count)
    back = command_line("audit", run_dir, "--labels", str(sheet))
    how = "Fill in the column `label` from the top: yes or no, or 1 to 5. Keep the column `id`."
    fields = {"sheet": str(sheet), "run_dir": str(run_dir), "next": [back]}
    put_either(as_json, fields, table([("Sheet", str(sheet)), ("To do", how)], [back]))


def _correct(run_dir: Path, sheet: Path, as_json: bool) -> None:
    result = apply_labels(run_dir, sheet)
    if as_json:
        put_json(result_fields(result))
        return
    worst = [row for row in audit_rows(result.audit, SHOWN_LABELS) if row[0].startswith("Row")]
    following = next_command(result, read_run(run_dir).command or {})
    put(table([*summary_rows(result), *worst], [following]))
