import shutil
from pathlib import Path

import pytest

from tests.coding_agents.provider import Provider

CODEX_CONFIG = """\
model_provider = "loopback"
[model_providers.loopback]
name = "loopback"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "LOOPBACK_API_KEY"
request_max_retries = 0
stream_max_retries = 0
"""
HOW = "Run tests/coding_agents/install, and then pytest through tests/coding_agents/isolated."


@pytest.fixture(autouse=True)
def provider(in_a_folder_of_its_own, tmp_path, monkeypatch):
    """A provider on loopback, and a home whose only content points both commands at it."""
    assert shutil.which("claude"), f"`claude` is missing. {HOW}"
    assert shutil.which("codex"), f"`codex` is missing. {HOW}"
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, f"There is a network. {HOW}"
    (home := tmp_path / "home" / ".codex").mkdir(parents=True)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    with Provider() as provider:
        (home / "config.toml").write_text(CODEX_CONFIG.format(url=provider.url))
        for name, value in {
            "HOME": str(home.parent),
            "ANTHROPIC_BASE_URL": provider.url,
            "ANTHROPIC_API_KEY": "dummy-anthropic-key-0000",
            "LOOPBACK_API_KEY": "dummy-loopback-key-0000",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_MAX_RETRIES": "0",
        }.items():
            monkeypatch.setenv(name, value)
        yield provider


@pytest.fixture
def with_each_tiny_model_built_once():
    """No test here uses one, so none needs to wait for torch."""
