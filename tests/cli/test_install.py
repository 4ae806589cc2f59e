"""`evograft install` adds to a project's files, and loses nothing in them."""

import json
import sys
import tomllib
from pathlib import Path

import pytest
import skills_ref

SKILL = Path(".claude/skills/evograft/SKILL.md")


def test_the_users_other_servers_and_comments_stay(cli):
    other = {"mcpServers": {"café": {"command": "x"}}, "note": 1}
    Path(".mcp.json").write_text(json.dumps(other), encoding="utf-8-sig")
    Path(".codex").mkdir()
    Path(".codex/config.toml").write_text(own := '# Mine\n[mcp_servers.x]\ncommand = "x"')
    for agent in ("claude-code", "codex"):
        assert cli("install", agent).out.count("Wrote") == 2
        assert "Nothing has changed" in cli("install", agent).out
    config = json.loads(Path(".mcp.json").read_bytes())
    assert config["mcpServers"].pop("evograft")["command"] == sys.executable
    assert config == other
    assert (text := Path(".codex/config.toml").read_text()).startswith(own)
    assert "OPENAI_API_KEY" in tomllib.loads(text)["mcp_servers"]["evograft"]["env_vars"]
    for folder in (SKILL.parent, Path(".agents/skills/evograft")):
        assert skills_ref.validate(folder) == []


def test_an_edited_skill_is_replaced_only_with_force(cli):
    cli("install", "claude-code")
    shipped = SKILL.read_text()
    SKILL.write_text("Mine.")
    assert "--force" in cli("install", "claude-code", status=2).err
    assert SKILL.read_text() == "Mine."
    cli("install", "claude-code", "--force")
    assert SKILL.read_text() == shipped


@pytest.mark.parametrize(
    ("agent", "name", "text"),
    [
        ("claude-code", ".mcp.json", '{"mcpServers": {},}'),
        ("claude-code", ".mcp.json", "[]"),
        ("claude-code", ".mcp.json", '{"mcpServers": []}'),
        ("codex", ".codex/config.toml", "model = "),
        ("codex", ".codex/config.toml", "mcp_servers = {}"),
    ],
)
def test_a_config_that_cannot_take_the_server_is_named_and_left(cli, agent, name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    assert name in cli("install", agent, status=2).err
    assert [each.read_text() for each in Path().rglob("*") if each.is_file()] == [text]


def test_without_the_extra_only_the_skill_is_installed(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert ".[mcp]" in cli("install", "claude-code").err
    assert SKILL.exists()
    assert not Path(".mcp.json").exists()
