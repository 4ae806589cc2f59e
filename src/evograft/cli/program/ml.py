"""`evograft ml`."""

from typing import Any

import click

from evograft.cli.flags import flag
from evograft.cli.output import PATH
from evograft.cli.program.exams import begin_exam, exam_flags

_OWN = ("table", "target", "metric", "predict", "id", "group", "time")
_METRICS = "accuracy, balanced_accuracy, f1, f1_macro, roc_auc, log_loss, rmse, mae or r2."


@click.command()
@click.argument("table", type=PATH)
@flag("target", "COL", "The column to predict.", required=True)
@flag("metric", "NAME", _METRICS)
@flag("predict", "FILE", "Unlabelled rows for the submission.", type=PATH)
@flag("id", "COL", "Names each row in the submission. Candidates do not see it.")
@flag("group", "COL", "Rows that share its value stay on one side. Inferred, unless none.")
@flag("time", "COL", "Seal the latest rows, and learn only from the past. Inferred likewise.")
@exam_flags
def ml(**given: Any) -> None:
    """Improve a pipeline that predicts a column of a table.

    TABLE is a CSV, TSV, JSON, JSON Lines or xlsx file. --seed also draws the split.
    """
    own = {name: given.pop(name) for name in _OWN}
    begin_exam("ml_evaluator", own | {"seed": given["seed"]}, given)
