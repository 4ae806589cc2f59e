"""The shapes that an artifact can take."""

from evograft.core.protocols import Strategy
from evograft.strategies.program import Program
from evograft.strategies.text import AppendRules, Components, KeyedRules, SingleSlot
from evograft.strategies.tree import FileTree

__all__ = [
    "AppendRules",
    "Components",
    "FileTree",
    "KeyedRules",
    "Program",
    "SingleSlot",
    "Strategy",
]
