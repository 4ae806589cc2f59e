"""Stores notes and facts beyond one run, and searches them by keyword and by meaning."""

from evograft.agents.memory.documents import read_notes
from evograft.agents.memory.mem0 import Mem0
from evograft.agents.memory.store import Found, Memory
from evograft.core.steps import Note

__all__ = ["Found", "Mem0", "Memory", "Note", "read_notes"]
