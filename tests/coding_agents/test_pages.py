"""Each block of the manual that names a coding agent runs by itself, with the real command."""

import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.docs import model
from tests.docs.pages import PAGES, ROOT, read_blocks
from tests.docs.session import CODING_AGENT, Session

pytestmark = pytest.mark.slow

BLOCKS = [
    pytest.param(page, block, id=f"{page.relative_to(ROOT)}-{number}")
    for page in PAGES
    for number, block in enumerate(read_blocks(page))
    if block.commands and CODING_AGENT.search(block.text)
]


def answer(seen):
    """Sort the tenants' messages as the manual's model does, and change nothing else."""
    is_known = any(message in seen.text for message in model.LABELS)
    return model.answer(seen.text) if is_known else "I found nothing to change."


def add_cap(command):
    """Keep a run short. The last of two flags counts, and a comment has to stay at the end."""
    is_on_tasks = re.search(r"evograft (evolve|eval) ", command.line)
    cap = "--max-calls 20" if is_on_tasks else "--iterations 1 --workers 1"
    return replace(command, line=re.sub(r"( +#.*)?$", rf" {cap}\1", command.line, count=1))


@pytest.mark.parametrize(("page", "block"), BLOCKS)
def test_a_block_runs(page, block, provider, monkeypatch, tmp_path_factory):
    examples = shutil.copytree(ROOT / "examples", Path("examples"))
    for file in (each for each in read_blocks(page) if each.title):
        (examples / file.title).parent.mkdir(parents=True, exist_ok=True)
        (examples / file.title).write_text(file.text)
    if not block.commands[0].line.startswith("cd examples"):
        monkeypatch.chdir(examples)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    provider.answer = answer
    session = Session(provider, monkeypatch, tmp_path_factory.mktemp("shell"))
    for command in block.commands:
        spends = bool(CODING_AGENT.search(command.line)) and "--dry-run" not in command.line
        before = len(provider.requests)
        session.run(add_cap(command) if spends else command)
        assert (len(provider.requests) > before) == spends
        if spends and "skills/sort-messages" in command.line:
            assert any("in one word" in each.text for each in provider.requests)
