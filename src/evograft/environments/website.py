"""A small reading list, served on loopback afresh for each episode."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from evograft.core.errors import InputError
from evograft.core.task import Score, Task
from evograft.core.threads import in_thread
from evograft.environments.browser import Browser

SHELVES = ("To read", "Reading", "Finished")
OWNED = ("Tides", "Bridges", "Mosses", "Clocks", "Comets", "Rivers")
WANTED = ("Bees", "Glass", "Knots", "Maps", "Salt", "Owls", "Paper", "Wind")
_START = dict.fromkeys(OWNED, SHELVES[0])


class Website(Browser):
    """Gold is the new shelf, or None, of each book that changes: `{"Bees": "Reading"}`."""

    def tasks(self) -> list[Task]:
        add, move = product(WANTED, SHELVES), product(OWNED, SHELVES[1:])
        return [
            *(Task(f'Add the book "{book}" to the shelf "{to}".', {book: to}) for book, to in add),
            *(Task(f'Move "{book}" to the shelf "{to}".', {book: to}) for book, to in move),
            *(Task(f'Remove the book "{book}".', {book: None}) for book in OWNED),
        ]

    def create(self, task: Task) -> None:
        self._server = _Server(("127.0.0.1", 0), _Pages)
        self._server.books = dict(_START)
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        in_thread(lambda: self._server.serve_forever(0.02))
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
        wanted = {book: shelf for book, shelf in {**_START, **task.gold}.items() if shelf}
        return Score(float(self._server.books == wanted), f"The list is {self._server.books}.")

    def release(self) -> None:
        super().release()
        self._server.stop()


class _Server(ThreadingHTTPServer):
    books: dict[str, str]

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: Any) -> None:
        """A browser may drop a connection at any time."""


class _Pages(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        books, title = self.server.books, unquote(self.path.removeprefix("/books/"))
        if self.path == "/new":
            body = _form("New book", "<label>Title <input name=title required></label>", "", "")
        elif title in books:
            field = f'<input type=hidden name=title value="{escape(title)}">'
            body = _form(title, field, books[title], "<button name=remove value=1>Remove</button>")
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


def _form(heading: str, title: str, shelf: str, more: str) -> str:
    options = "".join(f"<option{' selected' * (each == shelf)}>{each}" for each in SHELVES)
    return (
        f"<h1>{escape(heading)}</h1><a href=/>Home</a><form method=post action=/>{title}"
        f"<label for=shelf>Shelf</label><select id=shelf name=shelf>{options}</select>"
        f"<button>Save</button>{more}</form>"
    )
