"""What scores a program or an answer: a user's code in the sandbox, or one of our examiners."""

from typing import TYPE_CHECKING

from evograft.core import lazy_exports

if TYPE_CHECKING:
    from evograft.evaluators.ml import ml_evaluator
    from evograft.evaluators.quant import quant_evaluator
else:
    __getattr__ = lazy_exports(__name__, ml_evaluator="ml", quant_evaluator="quant")

__all__ = ["ml_evaluator", "quant_evaluator"]
