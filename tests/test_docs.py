"""The docs' Python blocks and the tutorial's commands run, and every other command parses."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from evograft.cli.app import app
from tests import toy
from tests.rows_server import RowsServer
from tests.servers import ModelServer

pytestmark = pytest.mark.thorough

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SLOW = "ml.md", "quant.md", "training.md"
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text())
    and page.name not in ("scaling.md", "tracking.md")  # see tests/cluster and tests/integrations
]


def list_commands(page):
    """Returns the arguments of each `evograft` command in a page's shell blocks."""
    blocks = re.findall(r"(?ms)^ *```(?:sh|console)\n(.*?)^ *```$", page.read_text())
    lines = "\n".join(blocks).replace("\\\n", " ")
    found = re.findall(r"(?m)^[ $]*(?:\w+=\S+ +)*evograft (.*)", lines)
    return [shlex.split(each, comments=True) for each in found]


def answer(prompt):
    return "Score: 7" if "Score: N" in prompt else toy.answer(f"a b c {prompt}")


@pytest.fixture
def server(monkeypatch):
    rows = [{"question": task.prompt, "answer": task.gold} for task in toy.tasks(50)]
    with ModelServer(answer) as server, RowsServer(rows) as hub:
        for name, value in (server.environment | {"HF_DATASETS_SERVER": hub.url}).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page.name in SLOW)) for page in PAGES],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, server):
    names = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), names)


def test_every_command_has_only_real_flags():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"]
    commands = [(page.name, each) for page in pages for each in list_commands(page)]
    assert len(commands) > 100
    for name, (verb, *given) in commands:
        flags = {
            flag
            for each in app.commands[verb].params
            for flag in (*each.opts, *each.secondary_opts)
        }
        assert {each for each in given if re.fullmatch(r"--[\w-]+", each)} <= flags, name


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        each
        for each in list_commands(ROOT / "docs/getting-started.md")
        if each[0] in ("evolve", "program") and "claude-code" not in each  # see tests/coding_agents
    ],
    ids=lambda each: each[1],
)
def test_the_tutorial_runs_on_the_examples(cli, server, command):
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    shorter = "--max-calls", {"evolve": 20, "program": 2}[command[0]]
    printed = cli(*command, *shorter, "--run-dir", "run").out
    assert ("No call was made" if "--dry-run" in command else "Verdict") in printed
    assert bool(server.requests) != ("--dry-run" in command)


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, (page.name, name)


def test_the_first_python_example_keeps_its_start_and_counts_every_token(server):
    names = {}
    exec(BLOCK.findall((ROOT / "docs/python.md").read_text())[0], names)
    result = names["result"]
    assert result.rendered.startswith("You are a helpful assistant.")
    assert (result.usage.calls, result.usage.tokens) == (len(server.requests), server.tokens)
    assert result.final_reward == 1
    log = toy.git(result.run_dir, "log", "stable")
    assert all(f'Add "Handle {name}."\n    \n    Estimated effect' in log for name in toy.COLOURS)
