"""`evograft quant`."""

from typing import Any

import click

from evograft.cli.flags import flag
from evograft.cli.output import PATH
from evograft.cli.program.exams import begin_exam, exam_flags

_OWN = (
    "prices", "cost", "borrow", "risk_free", "leverage", "delay", "folds", "gap", "date_format",
    "sheet",
)  # fmt: skip


@click.command()
@click.argument("prices", type=PATH)
@flag("cost", "BPS", "Basis points of the amount traded: 10.", type=float)
@flag("borrow", "BPS", "Basis points a year on shorts: 50.", type=float)
@flag("risk-free", "BPS", "Basis points a year that cash earns: 0.", type=float)
@flag("leverage", "X", "The cap on the sum of absolute weights: 1.", type=float)
@flag("delay", "ROWS", "From a decision to its trade: 1.", type=int)
@flag("folds", "N", "Walk-forward folds: 5.", type=int)
@flag("gap", "ROWS", "Between what fit() sees and its fold: 5.", type=int)
@flag("date-format", "FORMAT", "Such as %d/%m/%Y, if the dates leave doubt.")
@flag("sheet", "NAME", "The worksheet of an xlsx file.")
@exam_flags
def quant(**given: Any) -> None:
    """Evolve a trading strategy on a file of prices.

    PRICES has a date and a column for each asset, or the columns date, ticker and close, or one
    asset's open, high, low and close. Its last fifth is sealed, and scored once at the end.
    """
    own = {name: given.pop(name) for name in _OWN}
    begin_exam("quant_evaluator", own, given)
