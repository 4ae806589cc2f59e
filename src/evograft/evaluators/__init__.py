"""Evaluators score a program: a user's own code in the sandbox, or the ML and quant evaluators."""

from typing import TYPE_CHECKING

from evograft.core import lazy_exports

if TYPE_CHECKING:
    from evograft.evaluators.ml import ml_evaluator
    from evograft.evaluators.quant import quant_evaluator
else:
    __getattr__ = lazy_exports(__name__, ml_evaluator="ml", quant_evaluator="quant")

__all__ = ["ml_evaluator", "quant_evaluator"]
