"""Notes that outlast a run, searched by keyword and by meaning."""

from evograft.agents.memory.mem0 import Mem0
from evograft.agents.memory.memory import Found, Memory
from evograft.agents.memory.reading import read_notes
from evograft.core.notes import Note

__all__ = ["Found", "Mem0", "Memory", "Note", "read_notes"]
