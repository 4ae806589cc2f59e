"""The report in the `chromium` that is on the PATH."""

import shutil
from itertools import product

import pytest

from benchmarks.report import DRAWN, OFFLINE, UNFOLD
from evograft.report import write_report
from tests.programs import toy as programs
from tests.report.runs import FILE_NAME, MARKUP, folder_with_markup, stopped

pytestmark = pytest.mark.slow
RUNS = {
    "folder": lambda: folder_with_markup().run_dir,
    "program": lambda: programs.go([f"x = 1  # {MARKUP}", f"raise OSError({MARKUP!r})"])[0].run_dir,
    "stopped": lambda: stopped(110),
    "empty": lambda: stopped(0),
}


def visit(run_dir, script, modes=(("light", 1200),)):
    """The script's value in each mode, with all unfolded. Fails on any request or message."""
    from playwright.sync_api import sync_playwright  # only slow tests need it

    chromium = shutil.which("chromium")
    assert chromium, "Install chromium."
    address, found = write_report(run_dir).resolve().as_uri(), []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=OFFLINE)
        for scheme, width in modes:
            page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800})
            events = []
            for kind in ("request", "console", "pageerror", "dialog"):
                page.on(kind, lambda event, events=events: events.append(event))
            page.goto(address)
            page.click("nav >> text=Rejected")
            page.evaluate(UNFOLD)
            page.evaluate(DRAWN)  # whatever is lazily loaded has now been asked for
            assert [getattr(event, "url", event) for event in events] == [address]
            found.append(page.evaluate(script))
    return found


@pytest.mark.parametrize("name", RUNS)
def test_it_is_offline_silent_and_fits_in_every_mode(name):
    modes = [*product(["light", "dark"], [1200, 360])]
    script = """[
        document.documentElement.scrollWidth,
        parseInt(getComputedStyle(document.body).backgroundColor.slice(4)) > 128 ? "light" : "dark",
        document.querySelectorAll("script, img").length,
    ]"""
    assert visit(RUNS[name](), script, modes) == [[width, scheme, 0] for scheme, width in modes]


def test_markup_is_shown_as_text():
    ((title, text),) = visit(RUNS["folder"](), "[document.title, document.body.innerText]")
    assert title.startswith("Improved") and FILE_NAME in text
    for source in ("start", "edit", "task", "gold", "output", "feedback"):
        assert f"{source} {MARKUP}" in text


def test_outputs_are_side_by_side_where_there_is_room():
    script = """[...document.querySelector("#tasks .sides").children]
        .map(side => side.getBoundingClientRect().top)"""
    wide, narrow = visit(RUNS["folder"](), script, [("light", 1200), ("light", 360)])
    assert wide[0] == wide[1] and narrow[0] < narrow[1]


def test_the_policy_refuses_a_script_that_got_in():
    script = """() => {
        const added = Object.assign(document.createElement("script"), {text: "window.ran = true"});
        document.body.append(added);
        return window.ran ?? false;
    }"""
    assert visit(RUNS["empty"](), script) == [False]
