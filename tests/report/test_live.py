"""`evograft watch`: its server, and its page in the `chromium` that is on the PATH."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

from benchmarks.report import OFFLINE
from evograft.report import live
from tests import toy
from tests.report.runs import MARKUP, folder_with_markup, stopped

ROOT = Path(__file__).parents[2]
# A run that makes only as many rollouts as there are bytes in the file `allowed`.
PACED_RUN = """
import itertools, os, time
from tests import toy

counter = itertools.count(1)

def run(rendered, task):
    number = next(counter)
    while os.path.getsize("allowed") < number:
        time.sleep(0.01)
    return toy.run(rendered, task)

toy.go(run=run, run_dir="run")
"""


@contextmanager
def serving(run_dir):
    with live.ReportServer(run_dir) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def ask(server, path=None, method="GET", **headers):
    with closing(HTTPConnection(*server.server_address)) as connection:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path or server.page_path, headers=named)
        reply = connection.getresponse()
        return reply.status, reply.read().decode(), reply.headers


@pytest.fixture(autouse=True)
def without_rest(monkeypatch):
    monkeypatch.setattr(live, "REST_RATIO", 0)


@pytest.mark.thorough
def test_only_its_own_address_gets_the_page():
    with serving(stopped(5)) as server, serving(Path("stopped")) as other:
        assert server.server_address[0] == "127.0.0.1"
        for host in (f"127.0.0.1:{server.server_port}", "localhost:9", "[::1]:80", "LOCALHOST"):
            status, page, headers = ask(server, Host=host)
            assert status == 200 and "Stopped early" in page
        assert (headers["Cache-Control"], headers["X-Frame-Options"]) == ("no-store", "DENY")
        own = server.page_path
        paths = "/", other.page_path, own[:-1], f"{own}/spend", f"{own}/../journal.sqlite", "/spend"
        hosts = "site.test", "localhost.site.test", "127.0.0.1.site.test:80", "127.0.0.12", ""
        replies = [ask(server, e) for e in paths] + [ask(server, Host=e) for e in hosts]
        assert {reply[:2] for reply in replies} == {
            (403, "Open the address that `evograft watch` printed.")
        }
        assert ask(server, method="POST")[0] == 501


@pytest.mark.thorough
def test_the_run_is_read_again_only_once_it_has_changed(monkeypatch):
    monkeypatch.setattr(live, "render_page", render := toy.Counted(live.render_page))
    folder = stopped(20)
    before = (folder / "journal.sqlite").read_bytes()
    with serving(folder) as server:
        version = ask(server)[2]["ETag"]
        assert {ask(server, If_None_Match=version)[:2] for _ in range(5)} == {(304, "")}
        assert len(render.calls) == 1 and (folder / "journal.sqlite").read_bytes() == before
        toy.go(run_dir=folder)
        status, page, _ = ask(server, If_None_Match=version)
        assert status == 200 and "<h1>Improved</h1>" in page
        shutil.rmtree(folder)
        assert ask(server)[0] == 503 and "There is no run in stopped" in ask(server)[1]


@pytest.mark.thorough
def test_it_rests_while_the_run_goes_and_shows_the_end_at_once(monkeypatch):
    monkeypatch.setattr(live, "REST_RATIO", 1e9)
    with serving(stopped(20)) as server:
        pages = set()
        toy.go(run_dir="stopped", max_calls=60, on_event=lambda _: pages.add(ask(server)[1]))
        assert len(pages) == 1 and "<h1>Stopped early" in pages.pop()
        assert "<h1>Stopped early" not in ask(server)[1]


@pytest.mark.thorough
def test_a_missing_run_and_a_busy_port_are_refused(cli):
    assert "There is no run in nowhere" in cli("watch", "nowhere", status=2).err
    with serving(stopped(1)) as server:
        said = cli("watch", "stopped", "--port", server.server_port, status=2).err
    assert "Leave --port out" in said


@pytest.fixture
def start():
    """Starts Python with some arguments, and kills it at the end."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with ExitStack() as stack:

        def call(*arguments):
            environment = os.environ | {"PYTHONPATH": paths}
            command = [sys.executable, *map(str, arguments)]
            child = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
            stack.enter_context(child)
            stack.callback(child.kill)
            return child

        yield call


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright  # only slow tests need it

    chromium = shutil.which("chromium")
    assert chromium, "Install chromium."
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=OFFLINE)
        yield browser.new_page(viewport={"width": 1000, "height": 600})


def allow(rollouts):
    Path("allowed").write_bytes(b"." * rollouts)


@pytest.mark.slow
def test_the_page_follows_a_run_through_a_kill_to_its_end(start, page):
    from playwright.sync_api import expect

    def shows(selector, text):
        expect(page.locator(selector)).to_contain_text(text, timeout=30_000)

    allow(0)
    run = start("-c", PACED_RUN)
    while not Path("run/spend").exists():
        assert run.poll() is None
        time.sleep(0.02)
    watcher = start("-m", "evograft", "watch", "run", "--json")
    url, requests, errors = json.loads(watcher.stdout.readline())["url"], set(), []
    page.on("request", lambda request: requests.add(request.url))
    for kind in ("console", "pageerror"):
        page.on(kind, lambda event: errors.append(event))
    page.goto(url)
    shows("h1", "Still running")
    shows("#edits", "No edit stands accepted")

    allow(110)
    shows("#edits", "Handle")
    edit = page.locator("#edits details", has_text="Handle").first.element_handle()
    edit.query_selector("summary").click()
    page.click("#change .file > summary")  # this one is open at first
    edit.evaluate("node => node.scrollIntoView()")
    place = "node => [node.isConnected, node.open, Math.round(node.getBoundingClientRect().top)]"
    before, scrolled = edit.evaluate(place), page.evaluate("scrollY")
    assert before[:2] == [True, True] and scrolled > 0

    run.kill()
    shows("h1", "Stopped early")
    assert edit.evaluate(place) == before

    allow(1_000)
    assert start("-c", PACED_RUN).wait() == 0
    shows("h1", "Improved")
    assert edit.evaluate(place) == before and page.evaluate("scrollY") != scrolled
    assert page.title().startswith("Improved")
    assert page.get_attribute("#change .file", "open") is None
    assert (requests, errors) == ({url}, [])

    fresh = page.context.browser.new_page()
    fresh.goto(url)
    assert page.text_content("main") == fresh.text_content("main")

    expect(page.locator("#connection")).to_be_hidden()
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait() == 0
    shows("#connection", "This page is not being updated")
    shows("h1", "Improved")


@pytest.mark.slow
def test_markup_that_arrives_in_an_update_stays_text(page):
    from playwright.sync_api import expect

    with serving(stopped(5)) as server:
        page.goto(server.url)
        finished = folder_with_markup().run_dir
        shutil.rmtree("stopped")
        expect(page.locator("#connection")).to_contain_text("There is no run", timeout=30_000)
        finished.rename("stopped")
        expect(page.locator("main")).to_contain_text(f"output {MARKUP}", timeout=30_000)
        expect(page.locator("#connection")).to_be_hidden()
        assert page.title().startswith("Improved")
        assert page.locator("img, script").count() == 1
