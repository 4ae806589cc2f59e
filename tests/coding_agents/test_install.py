"""The real agents find what `evograft install` gives them."""

import json
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, input="", timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_claude_code_has_the_skill_and_reaches_the_server(cli, provider):
    cli("install", "claude-code")
    events = run("claude", "-p", "Hello", "--output-format", "stream-json", "--verbose")
    start = next(e for e in map(json.loads, events.splitlines()) if e.get("subtype") == "init")
    assert "evograft" in start["skills"]
    assert "evograft" in [each["name"] for each in start["mcp_servers"]]
    approval = {"hasTrustDialogAccepted": True, "enabledMcpjsonServers": ["evograft"]}
    (Path.home() / ".claude.json").write_text(json.dumps({"projects": {str(Path.cwd()): approval}}))
    assert "Connected" in run("claude", "mcp", "get", "evograft")


def test_codex_has_the_skill_and_the_server(cli, provider):
    cli("install", "codex")
    with (Path.home() / ".codex/config.toml").open("a") as config:
        config.write(f'[projects."{Path.cwd()}"]\ntrust_level = "trusted"\n')
    server = json.loads(run("codex", "mcp", "get", "evograft", "--json"))
    assert server["transport"]["args"][-1] == "mcp"
    assert "OPENAI_API_KEY" in server["transport"]["env_vars"]
    run("codex", "exec", "--skip-git-repo-check", "Hello")
    assert "evograft/SKILL.md" in str([each.body for each in provider.requests])
