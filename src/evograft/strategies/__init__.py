"""The shapes that an artifact can take."""

from evograft.core.protocols import Strategy
from evograft.strategies.program import Program
from evograft.strategies.text import AppendRules, Components, KeyedRules, SingleSlot

__all__ = ["AppendRules", "Components", "KeyedRules", "Program", "SingleSlot", "Strategy"]
