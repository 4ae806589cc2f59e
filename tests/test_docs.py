"""Every Python block in the README and the docs runs, and so does the headline snippet."""

import re
from pathlib import Path

import pytest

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
