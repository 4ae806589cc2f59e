"""A loopback stand-in for model providers."""

import json
import random
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Response:
    """A body that is not bytes is sent as JSON or, if it `streams` and is asked to, as events."""

    status: int
    body: object
    headers: dict = field(default_factory=dict)
    streams: bool = False


@dataclass(frozen=True)
class Stream:
    """Sent piece by piece: an event, raw bytes, seconds to pause, or STALL. It may be endless."""

    pieces: object


def error(status, message="Something went wrong.", headers=None, **detail):
    return Response(status, {"error": {"message": message, **detail}}, headers or {})


def rate_limit(retry_after=0.01):
    return error(429, "Too many requests.", {"Retry-After": str(retry_after)})


QUOTA = error(429, "You exceeded your current quota.", code="insufficient_quota")
BAD_KEY = error(401, "Incorrect API key.")
FORBIDDEN = error(403, "Forbidden.")
SERVER_ERROR = error(500)
ERROR_IN_200 = Response(200, {"error": {"code": 502, "message": "Upstream failed."}})
DROP = object()  # closes the connection without a word
CUT = object()  # closes it half-way through the body
STALL = object()  # says nothing until the server stops
DRIP = object()  # sends blank lines until the server stops
PASSING_FAULTS = (rate_limit(), SERVER_ERROR, error(503), ERROR_IN_200, DROP)


@dataclass(frozen=True)
class Received:
    path: str
    headers: dict
    body: dict

    @property
    def prompt(self):
        items = self.body.get("messages") or self.body["input"]
        items = [{"content": items}] if isinstance(items, str) else items
        system = self.body.get("system") or self.body.get("instructions")
        contents = [system, *(m.get("content") or m.get("output") for m in items)]
        return "\n\n".join(_text(content) for content in contents if content)


class ModelServer:
    """Speaks OpenAI's two APIs at `url` and Anthropic's at `anthropic_url`, streamed or not.

    The first requests get `faults`, in order, where None means an ordinary answer; `inject` adds
    more. Later ones fail at `fault_rate`, with one of `random_faults`, or get `answer(prompt)`,
    which is text or a fault. Four characters are a token. `requests` holds every request, and
    `answered` and `tokens` count the ordinary answers.
    """

    def __init__(
        self,
        answer=lambda prompt: "ok",
        *,
        faults=(),
        fault_rate=0.0,
        random_faults=PASSING_FAULTS,
        seed=0,
    ):
        self.answer = answer
        self.fault_rate = fault_rate
        self.requests = []
        self.answered = 0
        self.tokens = 0
        self.stopped = threading.Event()
        self._faults = deque(faults)
        self._random_faults = random_faults
        self._random = random.Random(seed)
        self._lock = threading.Lock()

    def __enter__(self):
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.stand_in = self
        self.anthropic_url = f"http://127.0.0.1:{self._http.server_port}"
        self.url = f"{self.anthropic_url}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopped.set()
        self._http.shutdown()
        self._http.server_close()

    @property
    def environment(self):
        """The variables that point both SDKs here."""
        return {
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": "dummy-openai-key-0000",
            "ANTHROPIC_BASE_URL": self.anthropic_url,
            "ANTHROPIC_API_KEY": "dummy-anthropic-key-0000",
        }

    def inject(self, *faults):
        self._faults.extend(faults)

    def respond(self, request):
        with self._lock:
            self.requests.append(request)
            if self._faults:
                if fault := self._faults.popleft():
                    return fault
            elif self._random.random() < self.fault_rate:
                return self._random.choice(self._random_faults)
        shape = _SHAPES.get(request.path.partition("?")[0])
        if shape is None:
            return error(404, "No such route.")
        text = self.answer(request.prompt)
        if not isinstance(text, str):
            return text
        room = 4 * next((request.body[key] for key in _LIMITS if key in request.body), 2**20)
        read, written = len(request.prompt) // 4 + 1, -(-len(text[:room]) // 4)
        with self._lock:
            self.answered += 1
            self.tokens += read + written
        return Response(200, shape(text[:room], len(text) > room, read, written), streams=True)


def _text(content):
    if isinstance(content, str):
        return content
    return "".join(block.get("text") or block.get("content", "") for block in content)


def _completion(text, cut_off, read, written):
    message = {"role": "assistant", "content": text}
    return {
        "choices": [{"message": message, "finish_reason": "length" if cut_off else "stop"}],
        "usage": {"prompt_tokens": read, "completion_tokens": written},
    }


def _message(text, cut_off, read, written):
    return {
        "content": [{"type": "text", "text": text}],
        "stop_reason": "max_tokens" if cut_off else "end_turn",
        "usage": {"input_tokens": read, "output_tokens": written},
    }


def _response(text, cut_off, read, written):
    return {
        "object": "response",
        "output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}],
        "status": "incomplete" if cut_off else "completed",
        "usage": {"input_tokens": read, "output_tokens": written},
    }


_SHAPES = {
    "/v1/chat/completions": _completion,
    "/v1/messages": _message,
    "/v1/responses": _response,
}
_EVENTS = {"Content-Type": "text/event-stream"}
_LIMITS = "max_tokens", "max_completion_tokens", "max_output_tokens"


def to_events(body, with_usage=True):
    """Split an answer of any of the three APIs into its events, with each text in two halves."""
    if "choices" in body:
        return [*_completion_events(body, with_usage), b"data: [DONE]\n\n"]
    if "output" in body:
        done = [{"type": "response.output_item.done", "item": item} for item in body["output"]]
        last = {"type": f"response.{body['status']}", "response": body}
        return [{"type": "response.created", "response": {}}, *done, last]
    return [*_message_events(body)]


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _completion_events(body, with_usage):
    (choice,) = body["choices"]
    deltas = []
    for key, value in choice["message"].items():
        if key == "tool_calls":
            for index, call in enumerate(value):
                first, second = _halves(call["function"]["arguments"])
                opening = call | {"function": call["function"] | {"arguments": first}}
                rest = {"function": {"arguments": second}}
                deltas += [{key: [{"index": index, **each}]} for each in (opening, rest)]
        elif isinstance(value, str) and key != "role":
            deltas += [{key: each} for each in _halves(value)]
        else:
            deltas.append({key: value})
    yield from ({"choices": [{"delta": delta}], "usage": None} for delta in deltas)
    yield {"choices": [{"delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield body | {"choices": []}


def _message_events(body):
    yield {"type": "message_start", "message": {"usage": body["usage"] | {"output_tokens": 1}}}
    for index, block in enumerate(body["content"]):
        opening, deltas = block, []
        if (kind := block["type"]) == "tool_use":
            opening, halves = block | {"input": {}}, _halves(json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": each} for each in halves]
        elif kind in ("text", "thinking"):
            opening = {"type": kind, kind: ""}
            deltas = [{"type": f"{kind}_delta", kind: each} for each in _halves(block[kind])]
            if "signature" in block:
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_start", "index": index, "content_block": opening}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    usage = {"output_tokens": body["usage"]["output_tokens"]}
    yield {"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}, "usage": usage}
    yield {"type": "message_stop"}


def _encode(event):
    if isinstance(event, bytes):
        return event
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # clients time out, and are killed, on purpose
            super().handle()

    def log_message(self, *_):
        pass

    def do_POST(self):
        stand_in, length = self.server.stand_in, int(self.headers["Content-Length"])
        sent = self.rfile.read(length)
        if len(sent) < length or stand_in.stopped.is_set():
            response = DROP
        else:
            headers = {name.lower(): value for name, value in self.headers.items()}
            response = stand_in.respond(Received(self.path, headers, asked := json.loads(sent)))
        if isinstance(response, Response):
            body, headers = response.body, response.headers
            if response.streams and asked.get("stream"):
                events = to_events(body, asked.get("stream_options", {}).get("include_usage"))
                body, headers = b"".join(map(_encode, events)), _EVENTS | headers
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self._begin(response.status, {"Content-Length": len(body), **headers})
            self.wfile.write(body)
            return
        self.close_connection = True
        if isinstance(response, Stream):
            self._begin(200, _EVENTS | {"Connection": "close"})
            for piece in response.pieces:
                if piece is STALL or isinstance(piece, float):
                    if stand_in.stopped.wait(None if piece is STALL else piece):
                        return
                else:
                    self.wfile.write(_encode(piece))
        elif response is STALL:
            stand_in.stopped.wait()
        elif response is CUT:
            self._begin(200, {"Content-Length": 100})
            self.wfile.write(b'{"choices"')
        elif response is DRIP:
            self._begin(200, {"Connection": "close"})
            while not stand_in.stopped.wait(0.02):
                self.wfile.write(b"\n")

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
