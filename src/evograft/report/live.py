"""Serves a run's report on loopback, and writes it again when the run's folder has changed."""

from __future__ import annotations

import secrets
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from evograft.core.artifact import digest
from evograft.core.errors import EvograftError, InputError
from evograft.engine.result import escape_controls
from evograft.report import render_page
from evograft.storage.calls import SPEND
from evograft.storage.folder import JOURNAL, is_running

REST_RATIO = 9  # of rest to rendering, so that watching takes at most a tenth of one core
# Any port is allowed, since a tunnel may change it. A site that rebinds its name sends that name.
_HOSTS = ("127.0.0.1", "localhost", "[::1]")
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class ReportServer(ThreadingHTTPServer):
    """Serves one page, at `url`. It reads the run only when a browser asks and it has changed."""

    def __init__(self, run_dir: Path, port: int = 0) -> None:
        self._run_dir, self._lock = run_dir, threading.Lock()
        self._version, self._page, self._rested_at = "", b"", 0.0
        self.read_page()
        try:
            super().__init__(("127.0.0.1", port), _ReportHandler)
        except OSError as error:
            raise InputError(
                f"Port {port} cannot be used: {error.strerror}. Leave --port out to get a free one."
            ) from None
        self.page_path = f"/{secrets.token_urlsafe(24)}"
        self.url = f"http://127.0.0.1:{self.server_port}{self.page_path}"

    def read_page(self) -> tuple[str, bytes]:
        """Return the page's version and its HTML. The end of a run is shown without a rest."""
        with self._lock:
            running = is_running(self._run_dir)  # a kill changes no file, but releases the lock
            is_due = not running or time.monotonic() >= self._rested_at
            if is_due and (version := self._find_version(running)) != self._version:
                began = time.thread_time()
                self._page = render_page(self._run_dir, version).encode()
                rest = REST_RATIO * (time.thread_time() - began)
                self._version, self._rested_at = version, time.monotonic() + rest
            return self._version, self._page

    def _find_version(self, running: bool) -> str:
        marks: list[Any] = [running]
        for name in (JOURNAL, f"{JOURNAL}-wal", SPEND):
            with suppress(OSError):
                if (stat := (self._run_dir / name).stat()).st_size:  # reading leaves an empty log
                    marks += name, stat.st_size, stat.st_mtime_ns
        return f'"{digest(marks)}"'


class _ReportHandler(BaseHTTPRequestHandler):
    server: ReportServer
    timeout = 30  # seconds, after which an idle connection gives up its thread

    def do_GET(self) -> None:
        host = self.headers.get("Host", "").lower().rstrip("0123456789").removesuffix(":")
        is_page = secrets.compare_digest(self.path.encode(), self.server.page_path.encode())
        if host not in _HOSTS or not is_page:
            self._reply(HTTPStatus.FORBIDDEN, b"Open the address that `evograft watch` printed.")
            return
        try:
            version, page = self.server.read_page()
        except (EvograftError, OSError) as error:
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, escape_controls(str(error)).encode())
            return
        if self.headers.get("If-None-Match") == version:
            self._reply(HTTPStatus.NOT_MODIFIED, b"", ETag=version)
        else:
            self._reply(HTTPStatus.OK, page, "html", ETag=version)

    def _reply(self, status: HTTPStatus, body: bytes, kind: str = "plain", **more: str) -> None:
        self.send_response(status)
        content = {"Content-Type": f"text/{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_HEADERS | more | (content if body else {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def handle(self) -> None:
        with suppress(ConnectionError):  # the tab was closed
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since each line would hold the secret."""
