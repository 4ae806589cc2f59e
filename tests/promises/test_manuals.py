"""The examples in the manual of each release still run."""

import re
import shlex
import tarfile
from pathlib import Path

import pytest

from evograft.cli.app import app
from tests import toy
from tests.docs.pages import parse_blocks
from tests.rows_server import RowsServer


def read_manuals():
    for archive in sorted(Path(__file__).parent.glob("manual-*.tar.xz")):
        with tarfile.open(archive) as tar:
            for page in filter(tarfile.TarInfo.isfile, tar):
                blocks = parse_blocks(tar.extractfile(page).read().decode())
                yield f"{archive.name.removesuffix('.tar.xz')}/{page.name}", blocks


PAGES = dict(read_manuals())
PYTHON = {
    page: [b.text for b in blocks if b.language == "python"] for page, blocks in PAGES.items()
}
ON_RAY = "manual-0.1.0/docs/scaling.md"  # see tests/cluster


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if PYTHON[page] and page != ON_RAY])
def test_the_python_runs(page, server, monkeypatch):
    server.answer = lambda text: "Score: 7" if "Score: N" in text else toy.answer(f"a b c {text}")
    names = {"__name__": "__main__"}
    with RowsServer([{"question": t.prompt, "answer": t.gold} for t in toy.tasks(50)]) as hub:
        monkeypatch.setenv("HF_DATASETS_SERVER", hub.url)
        for block in PYTHON[page]:
            exec(compile(block, page, "exec"), names)


def test_the_commands_keep_their_flags():
    """They name files that the manual did not give, so they cannot be run."""
    lines = [c.line for blocks in PAGES.values() for block in blocks for c in block.commands]
    found = re.findall(r"(?m)^ *(?:\w+=\S+ +)*evograft (.*)", "\n".join(lines))
    assert len(found) > 50
    for verb, *given in (shlex.split(each, comments=True) for each in found):
        params = app.commands[verb].params
        flags = {flag for each in params for flag in (*each.opts, *each.secondary_opts)}
        assert {each for each in given if re.fullmatch(r"--[\w-]+", each)} <= flags, given
