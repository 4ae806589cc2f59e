"""A loopback proxy that gives every system the same model, and counts its calls and tokens."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

SAMPLING = {
    "solver": {"temperature": 0.0, "max_tokens": 48},
    "reflector": {"temperature": 0.7, "max_tokens": 400},
}
RECONNECT_SECONDS = 180  # long enough to restart the server


def save(path, value):
    """Writes JSON so that a reader finds the whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{threading.get_native_id()}.partial")
    partial.write_text(json.dumps(value, indent=1), encoding="utf-8")
    partial.replace(path)


def load(path):
    return json.loads(path.read_text(encoding="utf-8"))


class Meter:
    """Forwards chat requests, whose `model` is a key of `SAMPLING`, to `server`.

    Each answered call is appended to `log`, and the calls already there count towards `cap`.
    Replies in the folder `cache` are reused, and count like any other.
    """

    def __init__(self, server, log, parallel, cap=None, cache=None):
        self.server, self.log, self.cap, self.cache = server, log, cap, cache
        self._slots, self._lock = threading.Semaphore(parallel), threading.Lock()
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch()
        self.calls = self.spend()["calls"]

    def spend(self):
        calls = [*map(json.loads, self.log.read_text(encoding="utf-8").splitlines())]
        return {
            "calls": len(calls),
            "reflections": sum(call["role"] == "reflector" for call in calls),
            "input_tokens": sum(call["usage"]["prompt_tokens"] for call in calls),
            "output_tokens": sum(call["usage"]["completion_tokens"] for call in calls),
        }

    def answer(self, request):
        """The HTTP status and the body of the reply."""
        role = request["model"]
        body = {"model": role, "messages": request["messages"], **SAMPLING[role]}
        if "response_format" in request:
            body["response_format"] = request["response_format"]
        with self._lock:
            if self.calls == self.cap:
                return 402, {"error": {"message": f"All {self.cap} calls are spent."}}
            self.calls += 1
        try:
            reply = self._reply(json.dumps(body).encode())
        except OSError as error:
            with self._lock:
                self.calls -= 1
            return getattr(error, "code", 502), {"error": {"message": f"{self.server}: {error}"}}
        call = {"role": role, "usage": reply["usage"], "messages": body["messages"]}
        with self._lock, self.log.open("a", encoding="utf-8") as file:
            print(json.dumps(call | {"reply": reply["choices"][0]["message"]}), file=file)
        return 200, reply

    def _reply(self, data):
        if self.cache is None:
            return self._forward(data)
        path = self.cache / f"{hashlib.sha256(data).hexdigest()}.json"
        if not path.exists():
            save(path, self._forward(data))
        return load(path)

    def _forward(self, data):
        url = f"{self.server.rstrip('/')}/chat/completions"
        request = Request(url, data, {"Content-Type": "application/json"})
        with self._slots:
            deadline = None
            while True:
                try:
                    with build_opener(ProxyHandler({})).open(request) as response:
                        return json.load(response)
                except OSError as error:
                    restarting = not isinstance(error, HTTPError) or error.code == 503
                    deadline = deadline or time.monotonic() + RECONNECT_SECONDS
                    if not restarting or time.monotonic() > deadline:
                        raise
                    time.sleep(1)

    @contextmanager
    def listening(self):
        """Serves on a free loopback port, and yields the base URL."""
        meter = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, reply = meter.answer(request)
                data = json.dumps(reply).encode()
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(data)))
                self.send_header("Connection", "close")
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            try:
                yield f"http://127.0.0.1:{proxy.server_port}/v1"
            finally:
                proxy.shutdown()
