"""Every block of the manual runs, and prints what the page shows. `-s` prints the whole output.

A page that needs more than the simulated model has a file of its name in `setups/`. That file's
`set_up(session)` is a context manager, inside which the page is followed.
"""

import re
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, ROOT, read_blocks
from tests.docs.session import find_missing

RUN_ELSEWHERE = {
    "docs/benchmarks.md": "tests/benchmarks/test_commands.py",
    "docs/guides/cluster.md": "tests/cluster/test_local.py",
    "CONTRIBUTING.md": ".ci/run",
}


def name(page):
    return str(page.relative_to(ROOT))


def set_up(page, session):
    stem = re.sub(r"[/-]", "_", page.removesuffix(".md").removeprefix("docs/").lower())
    if not (Path(__file__).parent / f"setups/{stem}.py").exists():
        return nullcontext()
    return import_module(f"tests.docs.setups.{stem}").set_up(session)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [name(page) for page in PAGES if read_blocks(page) and name(page) not in RUN_ELSEWHERE]
)
def test_a_page_runs(page, session):
    with set_up(page, session):
        session.follow(page)


@pytest.mark.parametrize(
    ("shown", "missing"),
    [
        (["Score 0.1 -> 0.9", "...", "Next apply ..."], None),
        (["Next apply ...", "Score 0.1 -> 0.9"], "Score 0.1 -> 0.9"),
        (["Verdict improved"], "Verdict improved"),
    ],
)
def test_shown_output_has_to_be_printed_in_order(shown, missing):
    printed = "Verdict  unclear\nScore    0.500 -> 1.000\nNext     apply run"
    assert find_missing(shown, printed) == missing


def test_no_block_is_left_out_by_its_language():
    known = "python", "sh", "console", "text"
    blocks = [(name(page), block) for page in PAGES for block in read_blocks(page)]
    assert [page for page, each in blocks if not each.title and each.language not in known] == []


def test_each_guide_opens_with_a_command_and_its_output():
    guides = [page for page in PAGES if page.parent.name == "guides"]
    opening = {name(page): read_blocks(page)[:1] for page in guides}
    assert len(guides) > 10
    shown = {page: [c.shown for b in first for c in b.commands] for page, first in opening.items()}
    assert [page for page, lines in shown.items() if not any(lines)] == []


def test_every_link_leads_to_a_page_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            text = target.read_text().lower() if anchor and target.exists() else ""
            headings = re.findall(r"(?m)^#+ (.*)", text)
            anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
            if not target.exists() or anchor not in ("", *anchors):
                broken.append(f"{name(page)}: {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_the_readme_links_every_page():
    linked = {*re.findall(r"\]\((docs/[^)#]*)", (ROOT / "README.md").read_text())}
    assert {name(page) for page in PAGES if name(page).startswith("docs/")} - linked == set()


def test_the_source_names_only_pages_that_exist():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    named = {each for file in files for each in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert {each for each in named if not (ROOT / each).exists()} == set()
