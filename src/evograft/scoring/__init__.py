"""Built-in rewards, each with feedback that a reflector can learn from."""

from typing import TYPE_CHECKING

from evograft.core import lazy_exports

if TYPE_CHECKING:
    from evograft.scoring.base import Scorer
    from evograft.scoring.registry import SCORER_NAMES, infer_scorer, scorer
else:
    __getattr__ = lazy_exports(
        __name__,
        SCORER_NAMES="registry",
        Scorer="base",
        infer_scorer="registry",
        scorer="registry",
    )

__all__ = ["SCORER_NAMES", "Scorer", "infer_scorer", "scorer"]
