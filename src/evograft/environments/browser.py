"""`Browser`, an environment in real Chromium, and `Website`, a bundled site for it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote, urljoin, urlsplit

from evograft.core.errors import InputError, missing_extra
from evograft.core.task import Score, Task
from evograft.core.threads import run_in_thread
from evograft.environments.base import Environment, tool

T = TypeVar("T")
TIMEOUT_MS = 15_000
_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_NO_BACKGROUND_TRAFFIC = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
)
_driver = ThreadPoolExecutor(1)  # Playwright's objects belong to the thread that made them

SHELVES = ("To read", "Reading", "Finished")
OWNED = ("Tides", "Bridges", "Mosses", "Clocks", "Comets", "Rivers")
WANTED = ("Bees", "Glass", "Knots", "Maps", "Salt", "Owls", "Paper", "Wind")
_INITIAL_BOOKS = dict.fromkeys(OWNED, SHELVES[0])


class Browser(Environment):
    """A website as an environment, in real Chromium. Subclass it, and set `url`.

    The agent sees the page's accessibility tree. Each episode has its own cookies. Only the host of
    `url`, and those in `hosts`, can be reached.

    Example:
        class Wiki(Browser):
            url = "http://localhost:8000"
    """

    url = ""
    hosts: Sequence[str] = ()

    def create(self, task: Task) -> None:
        if not (host := urlsplit(self.url).hostname):
            raise InputError(f"Set the `url` of {type(self).__name__}, like http://localhost:8000.")
        self._page = _driver.submit(lambda: _chromium(host, *self.hosts).new_page()).result()
        try:
            self.on_page(lambda page: page.set_default_timeout(TIMEOUT_MS))
            self.on_page(lambda page: page.goto(self.url))
        except Exception:
            Browser.release(self)
            raise

    def on_page(self, work: Callable[[Any], T]) -> T:
        """Call `work` with Playwright's page, on its thread. Use it in your own `evaluate`."""
        return _driver.submit(work, self._page).result()

    def observe(self) -> str:
        return str(self.on_page(lambda page: page.locator("body").aria_snapshot()))

    @tool
    def open(self, path: str) -> str:
        """Go to a path of this site, such as /."""
        address = urljoin(self.url, path)
        if urlsplit(address)[:2] != urlsplit(self.url)[:2] or "\\" in address:
            raise ValueError("That is not on this site.")
        self.on_page(lambda page: page.goto(address))
        return self.observe()

    @tool
    def click(self, name: str) -> str:
        """Click the link, button or checkbox of this name."""
        return self._act_on(name, ("link", "button", "checkbox", "radio"), lambda it: it.click())

    @tool
    def fill(self, name: str, text: str) -> str:
        """Type into the field of this name."""
        return self._act_on(name, ("textbox", "searchbox", "spinbutton"), lambda it: it.fill(text))

    @tool
    def select(self, name: str, option: str) -> str:
        """Choose an option in the list of this name."""

        def choose(menu: Any) -> None:
            if not menu.get_by_role("option", name=option, exact=True).count():
                raise ValueError(f"{name} has no option {option!r}.")
            menu.select_option(label=option)

        return self._act_on(name, ("combobox", "listbox"), choose)

    def release(self) -> None:
        self.on_page(lambda page: page.context.close())

    def _act_on(self, name: str, roles: Sequence[str], act: Callable[[Any], object]) -> str:
        def work(page: Any) -> None:
            found = (page.get_by_role(role, name=name, exact=True) for role in roles)
            if (element := next((each for each in found if each.count()), None)) is None:
                raise ValueError(f"This page has no {roles[0]} or the like named {name!r}.")
            act(element.first)
            page.wait_for_load_state()

        self.on_page(work)
        return self.observe()


@cache
def _playwright() -> Any:
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        raise missing_extra("A website", "browser") from None
    return sync_playwright().start()


@cache
def _chromium(*hosts: str) -> Any:
    driver = _playwright().chromium
    found = (*map(shutil.which, _PROGRAMS), driver.executable_path)
    program = os.environ.get("EVOGRAFT_BROWSER") or next(filter(None, found))
    if not os.path.isfile(program):
        raise InputError(
            "No Chromium was found. Install it, run `playwright install chromium`, or put its "
            "path in EVOGRAFT_BROWSER."
        )
    rules = ", ".join(["MAP * ~NOTFOUND", *(f"EXCLUDE {host}" for host in hosts)])
    flags = [*_NO_BACKGROUND_TRAFFIC, "--no-proxy-server", f"--host-resolver-rules={rules}"]
    return driver.launch(executable_path=program, args=flags)


class Website(Browser):
    """A bundled reading list, which each episode serves for itself on the loopback interface.

    A task's gold gives the new shelf, or None, of each book that changes: `{"Bees": "Reading"}`.
    """

    def tasks(self) -> list[Task]:
        add, move = product(WANTED, SHELVES), product(OWNED, SHELVES[1:])
        return [
            *(Task(f'Add the book "{book}" to the shelf "{to}".', {book: to}) for book, to in add),
            *(Task(f'Move "{book}" to the shelf "{to}".', {book: to}) for book, to in move),
            *(Task(f'Remove the book "{book}".', {book: None}) for book in OWNED),
        ]

    def create(self, task: Task) -> None:
        self._server = _WebsiteServer(("127.0.0.1", 0), _WebsiteHandler)
        self._server.books = dict(_INITIAL_BOOKS)
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        run_in_thread(lambda: self._server.serve_forever(0.02))
        try:
            super().create(task)
        except BaseException:
            self._server.stop()
            raise

    def evaluate(self, task: Task, answer: str) -> Score | None:
        if task.gold is None:
            return None
        if not isinstance(task.gold, Mapping):
            raise InputError(f'Gold here is like {{"Bees": "Reading"}}, not {task.gold!r:.60}.')
        wanted = {book: shelf for book, shelf in {**_INITIAL_BOOKS, **task.gold}.items() if shelf}
        return Score(float(self._server.books == wanted), f"The list is {self._server.books}.")

    def release(self) -> None:
        super().release()
        self._server.stop()


class _WebsiteServer(ThreadingHTTPServer):
    """Serves one episode's reading list. `books` maps each title to its shelf."""

    books: dict[str, str]

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: Any) -> None:
        """Ignore errors, since a browser may drop a connection at any time."""


class _WebsiteHandler(BaseHTTPRequestHandler):
    server: _WebsiteServer

    def do_GET(self) -> None:
        books, title = self.server.books, unquote(self.path.removeprefix("/books/"))
        if self.path == "/new":
            body = _form_html(
                "New book", "<label>Title <input name=title required></label>", "", ""
            )
        elif title in books:
            field = f'<input type=hidden name=title value="{escape(title)}">'
            body = _form_html(
                title, field, books[title], "<button name=remove value=1>Remove</button>"
            )
        else:
            rows = "".join(
                f'<li><a href="/books/{quote(book, "")}">{escape(book)}</a> {shelf}'
                for book, shelf in books.items()
            )
            body = f"<h1>Reading list</h1><a href=/new>New book</a><ul>{rows}</ul>"
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"<!doctype html><title>Reading list</title>{body}".encode())

    def do_POST(self) -> None:
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        if "remove" in form:
            self.server.books.pop(form["title"], None)
        elif form["shelf"] in SHELVES:
            self.server.books[form["title"]] = form["shelf"]
        self.send_response(303)
        self.send_header("Location", "/")
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        return


def _form_html(heading: str, title: str, shelf: str, more: str) -> str:
    options = "".join(f"<option{' selected' * (each == shelf)}>{each}" for each in SHELVES)
    return (
        f"<h1>{escape(heading)}</h1><a href=/>Home</a><form method=post action=/>{title}"
        f"<label for=shelf>Shelf</label><select id=shelf name=shelf>{options}</select>"
        f"<button>Save</button>{more}</form>"
    )
