"""Presets that choose a search and its operators. These names are for writing one."""

from typing import TYPE_CHECKING

from evograft.core.lazy import exports
from evograft.core.settings import one_of, real, whole
from evograft.methods.parts import Method, ProgramParts
from evograft.search.population.archive import Archive, Choice
from evograft.search.turns import together

if TYPE_CHECKING:
    from evograft.methods.routine import Proposal, Routine
else:
    __getattr__ = exports(__name__, Proposal="routine", Routine="routine")

__all__ = [
    "Archive",
    "Choice",
    "Method",
    "ProgramParts",
    "Proposal",
    "Routine",
    "one_of",
    "real",
    "together",
    "whole",
]
