"""Built-in rewards, each with feedback that a reflector can learn from."""

from typing import TYPE_CHECKING

from evograft.core.lazy import exports

if TYPE_CHECKING:
    from evograft.scoring.base import Scorer
    from evograft.scoring.catalogue import SCORER_NAMES, infer_scorer, scorer
else:
    __getattr__ = exports(
        __name__,
        SCORER_NAMES="catalogue",
        Scorer="base",
        infer_scorer="catalogue",
        scorer="catalogue",
    )

__all__ = ["SCORER_NAMES", "Scorer", "infer_scorer", "scorer"]
