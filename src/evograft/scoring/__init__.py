"""Built-in rewards, each with feedback that a reflector can learn from."""

from evograft.scoring.base import Scorer
from evograft.scoring.registry import SCORER_NAMES, infer_scorer, scorer

__all__ = ["SCORER_NAMES", "Scorer", "infer_scorer", "scorer"]
