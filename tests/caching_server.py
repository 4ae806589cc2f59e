"""A loopback provider that caches prompts, and bills for them, by Anthropic's and OpenAI's rules.

The model's name chooses the rules. Where a provider does not say, the stricter reading is taken: an
entry is found only if the blocks before it are cut in the same places.
"""

import json
import threading
import time
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

from tests.servers import ModelServer, Response, error

MAX_WRITES, LOOK_BACK, INTERVAL = 4, 20, 128


class Rules(NamedTuple):
    kind: str
    minimum: int  # tokens
    lifetime: int  # seconds since an entry's last use
    input: float  # this and the rest are list prices, in dollars per million tokens
    output: float
    read: float
    write: float


RULES = {
    "claude-sonnet-5-6": Rules("blocks", 1024, 300, 2, 10, 0.1, 2.5),
    "claude-haiku-4-5": Rules("blocks", 4096, 300, 1, 5, 0.1, 1.25),
    "gpt-6.1-terra": Rules("breakpoints", 1024, 1800, 1, 5, 0.05, 1.25),
    "gpt-5.5": Rules("automatic", 1024, 300, 5, 30, 0.5, 5),
}


class Block(NamedTuple):
    message: int
    role: str
    text: str
    marked: bool = False


def blocks_of(body):
    """The prompt as the provider reads it, from a request to any of the three APIs."""
    blocks = [Block(-2, "tools", json.dumps(body["tools"]))] if body.get("tools") else []
    system = {"role": "system", "content": body.get("system") or body.get("instructions")}
    for number, message in enumerate([system, *(body.get("messages") or body["input"])], -1):
        role = message.get("role") or ("tool" if "output" in message else "assistant")
        content = message.get("content") or message.get("output") or message.get("arguments") or []
        for part in [{"text": content}] if isinstance(content, str) else content:
            marked = "cache_control" in part or "prompt_cache_breakpoint" in part
            blocks.append(Block(number, role, _text_of(part), marked))
        calls = message.get("tool_calls") or ()
        blocks += [Block(number, role, each["function"]["arguments"]) for each in calls]
    return blocks


def _text_of(part):
    inner = part.get("text", part.get("content"))
    if isinstance(inner, list):
        return "".join(map(_text_of, inner))
    return json.dumps(part.get("input") or part.get("type")) if inner is None else inner


def joined(blocks):
    texts = {}
    for block in blocks:
        texts[block.message] = texts.get(block.message, "") + block.text
    return "\n\n".join(texts.values())


class CachingServer(ModelServer):
    """Answers with `answer(prompt)`: text, a fault, or a (tool's name, arguments) to call.

    An entry can be read only once the request that wrote it begins to answer, `latency` seconds
    after it arrived. Each reply is billed for `reasoning` more tokens. `bill` is in dollars,
    `uncached` is what the same tokens cost with no cache, and `counts` holds the tokens by kind.
    """

    def __init__(self, answer=lambda prompt: "ok", *, latency=0.0, reasoning=0):
        super().__init__(answer)
        self.latency, self.reasoning, self.clock = latency, reasoning, time.monotonic
        self.bill = self.uncached = 0.0
        self.counts = Counter()
        self.entries = {}  # when each was last used
        self._billing = threading.Lock()

    def respond(self, request):
        body, blocks = request.body, blocks_of(request.body)
        self.requests.append(request)
        rules = RULES[body["model"]]
        if refusal := _check(rules, body, blocks):
            return error(400, refusal, type="invalid_request_error")
        read, written, entries = self._look_up(rules, body, blocks)
        time.sleep(self.latency)
        if not isinstance(said := self.answer(joined(blocks)), str | tuple):
            return said
        sent = sum(len(each.text) for each in blocks) // 4 + 1
        received = len(str(said)) // 4 + 1 + self.reasoning
        with self._billing:
            self.entries |= dict.fromkeys(entries, self.clock())
            plain = sent * rules.input + received * rules.output
            change = read * (rules.read - rules.input) + written * (rules.write - rules.input)
            self.uncached += plain / 1e6
            self.bill += (plain + change) / 1e6
            self.counts.update(calls=1, input=sent, output=received, read=read, written=written)
        shape = _SHAPES[request.path.partition("?")[0]]
        return Response(200, shape(said, sent, received, read, written), streams=True)

    def _look_up(self, rules, body, blocks):
        """The tokens that are read and written, and the entries that the request uses or makes."""
        prefixes, lookups, writes = _PREFIXES[rules.kind](body, blocks)
        lookups, writes = (
            [prefixes[n] for n in each if prefixes[n][0] >= rules.minimum]
            for each in (lookups, writes)
        )
        oldest, model = self.clock() - rules.lifetime, body["model"]
        hits = [each for each in lookups if self.entries.get((model, each), oldest) > oldest]
        hit = max(hits, default=(0, 0))
        writes = [each for each in writes if each > hit]
        written = max(writes, default=hit)[0] - hit[0] if rules.kind != "automatic" else 0
        return hit[0], written, [(model, each) for each in (hit, *writes)]


def _check(rules, body, blocks):
    marks = sum(each.marked for each in blocks)
    if rules.kind == "automatic" and (marks or "prompt_cache_options" in body):
        return "prompt_cache_options and prompt_cache_breakpoint are not supported on this model."
    if rules.kind == "blocks" and marks + ("cache_control" in body) > MAX_WRITES:
        return f"A maximum of 4 blocks with cache_control may be provided. Found {marks}."
    if rules.kind == "blocks" and not all(each.text.strip() for each in blocks):
        return "text content blocks must contain non-whitespace text"
    return None


def _block_ends(blocks):
    sizes = accumulate(len(each.text) for each in blocks)
    digests = accumulate((hash(each[:3]) for each in blocks), lambda *pair: hash(pair))
    return [(size // 4, digest) for size, digest in zip(sizes, digests, strict=True)]


def _anthropic(body, blocks):
    """It writes at marks alone, and looks for an entry at each and in the 19 blocks before."""
    marks = [n for n, each in enumerate(blocks) if each.marked]
    marks += [len(blocks) - 1] * ("cache_control" in body)
    lookups = {n for mark in marks for n in range(max(0, mark + 1 - LOOK_BACK), mark + 1)}
    return _block_ends(blocks), lookups, marks


def _breakpoints(body, blocks):
    """Unless the mode is explicit, it also writes the whole prompt, and reads at messages' ends."""
    marks = [n for n, each in enumerate(blocks) if each.marked and each.role != "assistant"]
    lookups = [*marks[:2], *marks[-50:]]
    if (body.get("prompt_cache_options") or {}).get("mode") != "explicit":
        ends = {each.message: n for n, each in enumerate(blocks) if each.role != "assistant"}
        lookups += [*ends.values()][-1 - LOOK_BACK :]
        marks.append(lookups[-1])
    return _block_ends(blocks), lookups, marks[-MAX_WRITES:]


def _automatic(_, blocks):
    """It keeps every prefix that is a multiple of 128 tokens long, at no charge."""
    text = joined(blocks)
    ends = range(INTERVAL, sum(len(each.text) for each in blocks) // 4 + 1, INTERVAL)
    return [(end, hash(text[: 4 * end])) for end in ends], range(len(ends)), range(len(ends))


def _message(said, sent, received, read, written):
    block = {"type": "text", "text": said}
    if is_call := isinstance(said, tuple):
        block = {"type": "tool_use", "id": f"call_{sent}", "name": said[0], "input": said[1]}
    usage = {"input_tokens": sent - read - written, "output_tokens": received}
    usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return {
        "content": [block],
        "stop_reason": "tool_use" if is_call else "end_turn",
        "usage": usage,
    }


def _completion(said, sent, received, read, written):
    message = {"role": "assistant", "content": said}
    if is_call := isinstance(said, tuple):
        function = {"name": said[0], "arguments": json.dumps(said[1])}
        call = {"id": f"call_{sent}", "type": "function", "function": function}
        message |= {"content": None, "tool_calls": [call]}
    usage = {"prompt_tokens": sent, "completion_tokens": received}
    usage["prompt_tokens_details"] = {"cached_tokens": read, "cache_write_tokens": written}
    choice = {"message": message, "finish_reason": "tool_calls" if is_call else "stop"}
    return {"choices": [choice], "usage": usage}


def _response(said, sent, received, read, written):
    content = [{"type": "output_text", "text": said}]
    item = {"type": "message", "role": "assistant", "content": content}
    if isinstance(said, tuple):
        item = {"type": "function_call", "call_id": f"call_{sent}", "name": said[0]}
        item["arguments"] = json.dumps(said[1])
    usage = {"input_tokens": sent, "output_tokens": received}
    usage["input_tokens_details"] = {"cached_tokens": read, "cache_write_tokens": written}
    return {"status": "completed", "output": [item], "usage": usage}


_PREFIXES = {"blocks": _anthropic, "breakpoints": _breakpoints, "automatic": _automatic}
_SHAPES = {
    "/v1/messages": _message,
    "/v1/chat/completions": _completion,
    "/v1/responses": _response,
}
