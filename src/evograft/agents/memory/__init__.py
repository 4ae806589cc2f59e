"""Notes that outlast a run, searched by keyword and by meaning."""

from evograft.agents.memory.memory import Found, Memory
from evograft.agents.memory.reading import read_notes
from evograft.agents.memory.store import FILE

__all__ = ["FILE", "Found", "Memory", "read_notes"]
