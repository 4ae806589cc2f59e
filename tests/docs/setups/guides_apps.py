"""The chain app improves from end to end, and every token is counted."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def set_up(session):
    server, app = session.server, Path("examples/apps/chain/app.py").absolute()
    assert "evograft" not in app.read_text()
    # Python cannot save compiled modules from inside the sandbox.
    subprocess.run([sys.executable, app], cwd=app.parent, input=b"helmet", check=True)
    server.requests, server.tokens = [], 0
    yield
    result = json.loads(session.shell("evograft status runs/app --json"))
    assert (result["verdict"], result["baseline_reward"]) == ("improved", 0)
    assert result["usage"]["calls"] == len(server.requests)
    assert result["usage"]["tokens"] == server.tokens
    assert ", search for " in app.read_text()
    key = server.environment["OPENAI_API_KEY"].encode()
    assert not any(key in each.read_bytes() for each in Path("runs").rglob("*") if each.is_file())
