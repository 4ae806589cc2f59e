"""The model is slow until the run is resumed, so that there is a run to cancel."""

import threading
from contextlib import contextmanager
from pathlib import Path

from evograft.engine.result import read_run
from tests.docs import model

QUICK_REPLIES = 10


@contextmanager
def set_up(session):
    server, resumed = session.server, threading.Event()

    def answer(prompt):
        if len(server.requests) > QUICK_REPLIES:
            resumed.wait(120)
        return model.answer(prompt)

    def resume(line):
        resumed.set()
        return session.shell(line)

    server.answer, session.handlers["^evograft resume"] = answer, resume
    try:
        yield
    finally:
        resumed.set()
    assert read_run(Path("runs/night")).state == "finished"
    assert "Interrupted" in Path("runs/night/log.txt").read_text()
    assert Path(".claude/skills/evograft/SKILL.md").exists() and Path(".mcp.json").exists()
