"""The loopback server through which one job in the sandbox reaches the run's providers."""

from __future__ import annotations

import json
import re
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from evograft.core.errors import EvograftError, ProviderError, RunStopped
from evograft.core.metering import notify_run
from evograft.core.threads import run_in_thread
from evograft.models.proxy.apis import APIS, encode_event, find_api
from evograft.models.proxy.forwarding import (
    MAX_BODY_BYTES,
    AppRequest,
    AppResponse,
    ProviderRouter,
    refuse,
)

MAX_REQUESTS = 1_000  # of one job
MAX_CONNECTIONS = 256  # open at once
KEEP_ALIVE_SECONDS = 5.0  # between comments on a stream whose reply has not come yet
_VARIABLES = {
    "OPENAI": ("/v1", "OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "ANTHROPIC": ("", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"),
}
# The OpenAI Agents SDK would otherwise keep trying to upload its traces.
_NO_UPLOADS = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}

Exchange = tuple[AppRequest, AppResponse]
Send = Callable[[AppRequest], AppResponse]


class ModelProxy:
    """Gives each job of a command an address and a key of its own, which `router` serves.

    `start` is the text of the artifact as the user wrote it. A provider whose address is among the
    variables that the user has `passed` to the sandbox is left alone.
    """

    def __init__(self, router: ProviderRouter, start: str = "", passed: Sequence[str] = ()) -> None:
        self.router, self._start = router, start
        self._variables = {k: v for k, v in _VARIABLES.items() if {*passed}.isdisjoint(v)}

    @contextmanager
    def serve(
        self,
        listener: socket.socket | None,
        candidate: str = "",
        monitor: Callable[[Send, AppRequest], AppResponse] | None = None,
    ) -> Iterator[ProxySession]:
        """Serve a job that runs `candidate`. Leaving waits for the replies that are being paid.

        A `monitor` gets each request first, with the function that sends it.
        """
        assert listener
        send = partial(self._send, candidate)
        session = ProxySession(listener, partial(monitor, send) if monitor else send)
        for prefix, (path, *names) in self._variables.items():
            session.environment |= dict.fromkeys(names, session.url + path)
            session.environment[f"{prefix}_API_KEY"] = session.key
        try:
            yield session
        finally:
            session.close()
        responses = [response for _, response in session.exchanges]
        if unknown := next((each.unknown_model for each in responses if each.unknown_model), ""):
            if not any(
                each.reply and request.api.wire_format for request, each in session.exchanges
            ):
                raise RunStopped(unknown)
            notify_run(unknown)

    def _send(self, candidate: str, request: AppRequest) -> AppResponse:
        """Refuse a model that an edit brought in: a dearer one would pass for a better prompt."""
        named = re.compile(rf"(?<![\w.-]){re.escape(request.model)}(?![\w-]|\.\w)")
        is_new = named.search(candidate) and not named.search(self._start)
        if is_new and request.model not in self.router.names:
            raise refuse(f"An edit may not change the model, and {request.model} is a new one.")
        return self.router.send(request)


class ProxySession:
    """Serves one job, on threads that have the context, and so the meter, of the job's call.

    `environment` holds the job's variables, and `longest_wait` the seconds of its slowest request.
    """

    def __init__(self, listener: socket.socket, send: Send) -> None:
        self.key = f"evograft-{secrets.token_hex(16)}"
        # The key is in the address too, for an app that has a key of its own written into it.
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/{self.key}"
        self.environment = dict(_NO_UPLOADS)
        self.longest_wait = 0.0
        self._send, self._lock, self._is_open = send, threading.Lock(), True
        self._requests: list[tuple[AppRequest, Future[AppResponse]]] = []
        self._connections: set[socket.socket] = set()
        self._stop, stopped = socket.socketpair()
        self._accepting = run_in_thread(partial(self._accept, listener, stopped))

    @property
    def exchanges(self) -> list[Exchange]:
        """Each request with its response, in order of arrival. Read it once the job has ended."""
        return [(request, response.result()) for request, response in self._requests]

    def submit(self, request: AppRequest, is_retry: bool) -> Future[AppResponse]:
        """Start on a request. An SDK that tired of waiting gets the reply to its first attempt."""
        with self._lock:
            for earlier, response in reversed(self._requests if is_retry else []):
                if earlier.body == request.body:
                    return response
            if len(self._requests) >= MAX_REQUESTS or not self._is_open:
                raise refuse(f"The app is past the limit of {MAX_REQUESTS:,} requests for a task.")
            self._requests.append((request, run_in_thread(partial(self._respond, request))))
            return self._requests[-1][1]

    def close(self) -> None:
        self._stop.close()
        self._accepting.result()
        with self._lock:
            self._is_open, connections = False, [*self._connections]
        for connection in connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        wait([response for _, response in self._requests])

    def _respond(self, request: AppRequest) -> AppResponse:
        began = time.monotonic()
        try:
            return self._send(request)
        except EvograftError as error:  # the meter raises its own errors again after the job
            return AppResponse.from_error(error)
        finally:
            self.longest_wait = max(self.longest_wait, time.monotonic() - began)

    def _accept(self, listener: socket.socket, stopped: socket.socket) -> None:
        with stopped, selectors.PollSelector() as waiting, suppress(OSError, ValueError):
            listener.setblocking(False)
            for each in (listener, stopped):
                waiting.register(each, selectors.EVENT_READ)
            while all(key.fileobj is listener for key, _ in waiting.select()):
                with suppress(BlockingIOError, ConnectionError):
                    connection = listener.accept()[0]
                    if len(self._connections) >= MAX_CONNECTIONS:
                        connection.close()
                        continue
                    with self._lock:
                        self._connections.add(connection)
                    run_in_thread(partial(self._handle, connection))

    def _handle(self, connection: socket.socket) -> None:
        try:
            with connection, suppress(OSError):
                connection.setblocking(True)
                server: Any = self
                _ProxyHandler(connection, ("", 0), server)
        finally:
            with self._lock:
                self._connections.discard(connection)


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Any  # the session

    def log_message(self, *_: Any) -> None:
        pass

    def do_GET(self) -> None:
        self.do_POST()

    def do_POST(self) -> None:
        path, length = urlsplit(self.path).path, self.headers.get("content-length", "")
        headers = {name.lower(): value for name, value in self.headers.items()}
        bearer = headers.get("authorization", "").removeprefix("Bearer ")
        keys = path.strip("/").partition("/")[0], bearer, headers.get("x-api-key", "")
        if not any(secrets.compare_digest(k.encode(), self.server.key.encode()) for k in keys):
            return self._refuse(401, "This address serves one task of a run, and no other key.")
        if not (api := find_api(path)) or self.command != "POST":
            served = ", ".join(each.path for each in APIS)
            return self._refuse(404, f"evograft serves only POST requests to {served}.")
        if not (length.isascii() and length.isdigit()) or int(length[:20]) > MAX_BODY_BYTES:
            limit = MAX_BODY_BYTES // 2**20
            return self._refuse(413, f"A request needs a Content-Length, of up to {limit} MiB.")
        try:
            request = AppRequest.parse(api, self.rfile.read(int(length)), headers)
            is_retry = headers.get("x-stainless-retry-count", "0") != "0"
            pending = self.server.submit(request, is_retry)
        except ProviderError as error:
            return self._refuse(400, str(error))
        if request.streams:
            return self._stream(request, pending)
        return self._send_json(pending.result())

    def _stream(self, request: AppRequest, pending: Future[AppResponse]) -> None:
        """Send an early error with its status. Keep a client from timing out on a slow reply."""
        if wait([pending], KEEP_ALIVE_SECONDS).done and pending.result().status != 200:
            return self._send_json(pending.result())
        self._send_head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        while not wait([pending], KEEP_ALIVE_SECONDS).done:
            self._send_chunk(b": waiting\n\n")
        status, body, *_ = pending.result()
        events = request.api.split_answer(request.body, body) if status == 200 else [body]
        self._send_chunk(b"".join(map(encode_event, events)))
        return self._send_chunk(b"")

    def _refuse(self, status: int, message: str) -> None:
        self.close_connection = True  # its body may not have been read
        self._send_json(AppResponse.from_error(refuse(message))._replace(status=status))

    def _send_json(self, response: AppResponse) -> None:
        content = json.dumps(response.body).encode()
        headers = {"Content-Type": "application/json", "Content-Length": str(len(content))}
        self._send_head(response.status, headers)
        self.wfile.write(content)

    def _send_head(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        closing = {"Connection": "close"} if self.close_connection else {}
        for name, value in {**headers, **closing, "x-should-retry": "false"}.items():
            self.send_header(name, value)  # whatever a retry could fix has been retried
        self.end_headers()

    def _send_chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
