"""Every OpenAI and Anthropic model that users are shown is current in the installed SDK."""

import re
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NAME = re.compile(
    r"(?<![\w-])(?:gpt-\d|claude-(?:\d|opus|sonnet|haiku|fable|mythos)|o[134](?=-mini|-pro|[\"`]))"
    r"(?:[\w.-]*\w)?"
)


def sdk_file(package, path):
    """Importing an SDK takes a second, and OpenAI's list of shutdowns is only in its source."""
    return Path(find_spec(package).origin).parent / path


@pytest.fixture(scope="module")
def current():
    listed, _, retired = (
        sdk_file("openai", "types/shared/chat_model.py").read_text().partition("Deprecated values")
    )
    listed += sdk_file("anthropic", "types/model.py").read_text()
    retiring = runpy.run_path(sdk_file("anthropic", "_data/deprecated_models.py"))
    quoted = re.compile(r'"([\w.-]+)"')
    return {*quoted.findall(listed)} - {*quoted.findall(retired), *retiring["DEPRECATED_MODELS"]}


def test_retired_and_unlisted_names_are_recognised(current):
    text = 'openai:gpt-5-mini. "openai/gpt-4o-mini", us.anthropic.claude-opus-4-5 "o3" claude-code'
    assert NAME.findall(text) == ["gpt-5-mini", "gpt-4o-mini", "claude-opus-4-5", "o3"]
    assert current.isdisjoint(NAME.findall(text))


def test_the_docs_examples_and_source_name_only_current_models(current):
    files = [
        ROOT / "README.md",
        *(f for d in ("docs", "examples", "src") for f in (ROOT / d).rglob("*")),
    ]
    found = [
        (name, f"{file.relative_to(ROOT)}:{number}")
        for file in files
        if file.suffix in (".md", ".py", ".toml", ".yaml", ".yml", ".json", ".sh", ".html")
        for number, line in enumerate(file.read_text().splitlines(), 1)
        for name in NAME.findall(line)
    ]
    assert found
    stale = [f"{place} {name}" for name, place in found if name not in current]
    assert not stale, "\n".join(stale)
