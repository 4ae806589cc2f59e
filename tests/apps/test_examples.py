"""The apps in examples/apps, none of which imports evograft, improve from end to end.

The chain is run by its page, `docs/guides/apps.md`.
"""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from tests.apps.shop import NODE_MODULES, ShopServer, copy_app
from tests.servers import DROP

pytestmark = pytest.mark.slow

COMMON = "--frozen", "prices.txt", "--model", "openai:gpt-6.1-terra", "--run-dir", "run", "--json"
COMMON += "--workers", "4", "--held-out-frac", "0.2"


@pytest.fixture
def shop(monkeypatch):
    with ShopServer() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.mark.parametrize(
    ("name", "command", "file"),
    [("agent", "python", "app.py"), ("node", "node", "app.mjs")],
)
def test_an_app_improves_and_every_token_is_counted(shop, cli, name, command, file):
    app = copy_app(name)
    if name == "node":
        (app / "node_modules").symlink_to(NODE_MODULES)
    else:  # Python cannot save compiled modules from inside the sandbox
        subprocess.run([sys.executable, file], cwd=app, input=b"helmet", check=True)
        shop.requests, shop.tokens = [], 0
    assert "evograft" not in (app / file).read_text()
    options = "--start", name, "--run-cmd", f"{command} {file}", "--max-calls", "160"
    result = json.loads(cli("evolve", "cases.csv", *options, *COMMON).out)
    assert (result["verdict"], result["baseline_reward"]) == ("improved", 0)
    assert (result["usage"]["calls"], result["usage"]["tokens"]) == (
        len(shop.requests),
        shop.tokens,
    )
    cli("apply", "run")
    assert ", search for " in (app / file).read_text()
    key = shop.environment["OPENAI_API_KEY"].encode()
    assert not any(key in each.read_bytes() for each in Path("run").rglob("*") if each.is_file())


def test_a_kill_between_an_apps_requests_repeats_none_that_finished(shop, cli):
    (copy_app("node") / "node_modules").symlink_to(NODE_MODULES)
    options = "--start", "node", "--run-cmd", "node app.mjs", "--max-calls", "80"
    plain, held = shop.answer, []

    def answer(prompt):
        """Keep each rollout at its second request, and kill the run once all four are there."""
        if "Price list:" not in prompt:
            return plain(prompt)
        held.append(prompt)
        if len(held) == 4:
            os.kill(process.pid, signal.SIGKILL)
        process.wait()
        return DROP

    shop.answer = answer
    process = subprocess.Popen(
        [sys.executable, "-m", "evograft", "evolve", "cases.csv", *options, *COMMON]
    )
    assert process.wait() == -signal.SIGKILL
    finished = Counter(each.prompt for each in shop.requests if each.path.endswith("responses"))
    assert finished.total() == 4
    shop.answer, before = plain, len(shop.requests)
    result = json.loads(cli("resume", "run", "--json").out)
    resumed = [each.prompt for each in shop.requests[before:]]
    assert {*held} <= {*resumed}  # the four rollouts went on from their second requests
    with closing(sqlite3.connect("run/journal.sqlite")) as journal:
        sql = "SELECT count(*) FROM calls WHERE status = 'answered' GROUP BY step, request"
        assert {count for (count,) in journal.execute(sql)} == {1}
    assert result["usage"]["tokens"] == shop.tokens
