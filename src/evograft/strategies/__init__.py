"""Strategies define what evolves: a prompt, a list of rules, a folder or a program."""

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
