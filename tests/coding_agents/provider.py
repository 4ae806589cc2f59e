"""A loopback provider for the real `claude` and `codex`, and the model behind it."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from evograft.models.prices import ListPrice, TokenCounts

OUTPUT_TOKENS, MIN_CACHED_TOKENS = 60, 1_024


class Shell(NamedTuple):
    command: str


class Refusal(NamedTuple):
    status: int
    error: dict


class Seen(NamedTuple):
    """A request. `text` is all the text in it, and `results` are those of its tool calls."""

    body: dict
    headers: dict
    text: str
    results: list

    @property
    def tokens(self):
        return len(json.dumps(self.body)) // 4

    @property
    def tools(self):
        groups = [self.body, *self.body.get("input", ())]
        return [tool for group in groups for tool in group.get("tools") or ()]


def obey(seen):
    """Run each command that the instructions in the request give, in order, and nothing else."""
    commands = re.findall(r"^Run: `(.*)`$", seen.text, re.MULTILINE)
    if len(seen.results) == len(commands):
        return "Done."
    skill = re.search(r"this skill: (\S+)|<path>(\S+)/SKILL.md</path>", seen.text)
    folder = (skill[1] or skill[2]) if skill else "."
    return Shell(commands[len(seen.results)].replace("SKILL", folder))


class Provider:
    """Answers with `answer(seen)`: text, a `Shell` or a `Refusal`. It bills at the list price.

    With `caches`, it caches up to Anthropic's marks, or a whole request under OpenAI's cache key.
    """

    def __init__(self):
        self.answer, self.requests, self.bills = obey, [], []
        self.caches, self._cached = False, set()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.provider = self
        self.port = self._http.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    @property
    def text(self):
        return "\n".join(seen.text for seen in self.requests)

    def cost(self, price=None):
        return sum((price or ListPrice(model)).cost(tokens) for model, tokens in self.bills)

    def bill(self, seen):
        prefixes = [*_prefixes(seen.body)] if self.caches else []
        read = max((size for key, size, _ in prefixes if key in self._cached), default=0)
        marked = {k: size for k, size, mark in prefixes if mark and size >= MIN_CACHED_TOKENS}
        self._cached |= marked.keys()
        tokens = TokenCounts(seen.tokens, OUTPUT_TOKENS, read, max([read, *marked.values()]) - read)
        self.bills.append((seen.body["model"], tokens))
        return tokens


def _prefixes(body):
    """Yield a key for the prompt up to each block, its tokens, and whether it is to be cached."""
    blocks = [*body.get("tools", ()), *body.get("system", ()), *body.get("input", ())]
    for message in body.get("messages", ()):
        content = message["content"]
        blocks += [{"type": "text", "text": content}] if isinstance(content, str) else content
    key, size = (body["model"], body.get("prompt_cache_key")), 0
    for block in blocks:
        text = json.dumps({k: v for k, v in block.items() if k not in ("cache_control", "id")})
        key, size = hash((key, text)), size + len(text)
        yield key, size // 4, "cache_control" in block or ("input" in body and block is blocks[-1])


def _texts(value):
    if isinstance(value, dict):
        for key in ("system", "instructions", "messages", "input", "content", "text"):
            yield from _texts(value.get(key))
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, str):
        yield value


def _results(body):
    items = [*body.get("input", ())]
    for message in body.get("messages", ()):
        items += message["content"] if isinstance(message["content"], list) else []
    kinds = ("tool_result", "custom_tool_call_output")
    return [str(i.get("content") or i.get("output")) for i in items if i.get("type") in kinds]


def _messages(reply, seen, number, tokens):
    is_call = isinstance(reply, Shell)
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": reply}
    if is_call:
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": "Bash", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply._asdict())}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "content": []}
    usage = {
        "input_tokens": tokens.input - tokens.cache_read - tokens.cache_write,
        "cache_read_input_tokens": tokens.cache_read,
        "cache_creation_input_tokens": tokens.cache_write,
        "output_tokens": 1,
    }
    message |= {"model": seen.body["model"], "usage": usage}
    yield "message_start", {"message": message}
    yield "content_block_start", {"index": 0, "content_block": block}
    yield "content_block_delta", {"index": 0, "delta": delta}
    yield "content_block_stop", {"index": 0}
    stop = {"stop_reason": "tool_use" if is_call else "end_turn"}
    yield "message_delta", {"delta": stop, "usage": {"output_tokens": OUTPUT_TOKENS}}
    yield "message_stop", {}


def _responses(reply, seen, number, tokens):
    content = [{"type": "output_text", "text": reply}]
    item = {"type": "message", "role": "assistant", "id": f"msg_{number}", "content": content}
    if isinstance(reply, Shell):
        code = f"text(JSON.stringify(await tools.exec_command({json.dumps({'cmd': reply[0]})})))"
        item = {"type": "custom_tool_call", "call_id": f"c{number}", "name": "exec", "input": code}
    usage = {"input_tokens": seen.tokens, "output_tokens": OUTPUT_TOKENS}
    usage["total_tokens"] = sum(usage.values())
    cached = {"cached_tokens": tokens.cache_read, "cache_write_tokens": tokens.cache_write}
    usage["input_tokens_details"] = cached
    yield "response.created", {"response": {"id": f"resp_{number}"}}
    yield "response.output_item.done", {"item": item}
    yield "response.completed", {"response": {"id": f"resp_{number}", "usage": usage}}


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # agents are killed on purpose
            super().handle()

    def log_message(self, *_):
        pass

    def do_POST(self):
        provider = self.server.provider
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        seen = Seen(body, dict(self.headers), "\n".join(_texts(body)), _results(body))
        provider.requests.append(seen)
        reply = provider.answer(seen)
        is_refusal = isinstance(reply, Refusal)
        self.send_response(reply.status if is_refusal else 200)
        self.send_header("Content-Type", "application/json" if is_refusal else "text/event-stream")
        self.end_headers()
        if is_refusal:
            self.wfile.write(json.dumps({"type": "error", "error": reply.error}).encode())
            return
        events = _messages if "/messages" in self.path else _responses
        for kind, data in events(reply, seen, len(provider.requests), provider.bill(seen)):
            data = json.dumps({"type": kind, **data})
            self.wfile.write(f"event: {kind}\ndata: {data}\n\n".encode())
