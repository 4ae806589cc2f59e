"""The page's router sends what evograft's own does."""

import json
from contextlib import contextmanager
from pathlib import Path

from evograft import load_agent, scripted


@contextmanager
def set_up(session):
    yield
    texts = {"router": "Sums go to 2.", "expert 1": "Chat.", "expert 2": "Add."}
    Path("agent.json").write_text(json.dumps(texts | {"evograft.method": '{"name": "eevee"}'}))
    ours, theirs = scripted("2"), scripted("2")
    load_agent("agent.json", ours)("What is 2 + 2?")
    assert session.names["choose_expert"]("What is 2 + 2?", theirs, "agent.json") == "Add."
    assert theirs.requests[0].messages == ours.requests[0].messages
