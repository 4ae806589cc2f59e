"""Presets that choose a search and its operators. These names are for writing one."""

from typing import TYPE_CHECKING

from evograft.core import lazy_exports
from evograft.core.settings import one_of, real, whole
from evograft.methods.base import Method, ProgramParts
from evograft.search.archive import Archive, Choice
from evograft.search.routine import together

if TYPE_CHECKING:
    from evograft.methods.routine import Proposal, Routine, ValidationSplit
else:
    __getattr__ = lazy_exports(
        __name__, Proposal="routine", Routine="routine", ValidationSplit="routine"
    )

__all__ = [
    "Archive",
    "Choice",
    "Method",
    "ProgramParts",
    "Proposal",
    "Routine",
    "ValidationSplit",
    "one_of",
    "real",
    "together",
    "whole",
]
