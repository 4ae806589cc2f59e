"""The provider for OpenAI's two APIs: chat completions, which most servers offer, and Responses."""

from __future__ import annotations

import json
import re
import string
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, ClassVar
from urllib.parse import urlsplit

from evograft.core.attachments import content_parts, message_text
from evograft.core.chat import Message, Reply, Request, ToolCall
from evograft.core.errors import InputError, ProviderError
from evograft.core.retries import Retries
from evograft.models.base import Model, parse_finish_reason
from evograft.models.hosted import DEFAULT_TIMEOUT, ErrorResponse
from evograft.models.prices import Price
from evograft.models.providers.refusals import API, API_FOR_TOOLS, LIMIT_FIELD, NO_REASONING
from evograft.models.providers.sdk import SdkModel, ServerConfig
from evograft.models.providers.streaming import Events, add_delta
from evograft.models.providers.wire_format import (
    Fields,
    WireFormat,
    build_breakpoint_settings,
    remove_state,
    takes_breakpoints,
)

DEFAULT_URL = "https://api.openai.com/v1"
_NOT_SENT_BACK = "annotations", "audio", "function_call", "index", "refusal"

MIN_OUTPUT_TOKENS = 16  # the API refuses a lower limit
_LAST_EVENTS = "response.completed", "response.incomplete", "response.failed"

MIN_WINDOW = 1_000  # tokens: no context window is smaller
MAX_CHATS = 10_000  # whose last count is remembered
USUAL_WINDOWS = [2**power for power in range(11, 19)]
KEPT_TOKENS = 5  # Ollama keeps up to this many from the start, beside the end of the prompt
_WORD = re.compile(rf"[^\s{re.escape(string.punctuation)}\u2010-\u2bff]+")
_CLOSING_MARK = re.compile(rf"[{re.escape(string.punctuation)}]\s")
_IDEOGRAPH = re.compile(r"[\u3400-\u9fff]")


def openai_compatible(
    model: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    price: Price | None = None,
    retries: Retries | None = None,
    headers: Mapping[str, str] | None = None,
    extra_body: Mapping[str, Any] | None = None,
    reasoning_effort: str | None = None,
    response_format: str | Mapping[str, Any] | None = None,
    cache: bool = True,
) -> Model:
    """Create a model on any server that offers OpenAI's chat completions API.

    Args:
        model: The model's name on that server.
        base_url: By default OPENAI_BASE_URL, or else OpenAI's own.
        api_key: By default OPENAI_API_KEY. Only OpenAI's own server requires one.
        max_tokens: The limit on a reply, reasoning included.
        temperature: None leaves it to the server.
        timeout: Seconds of silence after which an attempt is given up.
        price: By default, the model's list price.
        retries: How transient failures are retried.
        headers: Added to every request.
        extra_body: Parameters that are added to every request, such as `seed`.
        reasoning_effort: Such as "low" or "high". None leaves it to the server.
        response_format: "json" for any JSON object, or a JSON schema that replies must follow.
        cache: Whether to ask the server to cache the stable start of each prompt.

    Example:
        model = openai_compatible("qwen3", base_url="http://localhost:8000/v1", price=Price(0, 0))
    """
    if not find_spec("openai"):
        raise InputError("This model needs the `openai` package. Run: pip install openai")
    server = ServerConfig.resolve("OPENAI", DEFAULT_URL, base_url, api_key, headers)
    if _has_domain(server.url, "openai.com"):
        server.require_key()
    return OpenAIModel(
        model,
        server,
        extra_body,
        max_tokens=max_tokens,
        temperature=temperature,
        timeout=timeout,
        price=price,
        retries=retries,
        reasoning_effort=reasoning_effort,
        response_format=response_format,
        cache=cache,
    )


class OpenAIModel(SdkModel):
    """Uses chat completions, and the Responses API for what the server says needs it."""

    sdk, client_class, route = "openai", "OpenAI", "/(chat/completions|responses)"

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._truncation = TruncationCheck(self.name, self._server.url)

    def generate(self, request: Request) -> Reply:
        self._truncation.check(request, reply := super().generate(request))
        return reply

    def _choose_format(self, request: Request, refused: Mapping[str, set[str]]) -> WireFormat:
        in_chat = refused[ChatFormat.name]
        if API in in_chat or (request.tools and API_FOR_TOOLS in in_chat):
            return ResponsesFormat()
        is_newer = takes_newer_limit(self._server.url) != (LIMIT_FIELD in in_chat)
        return ChatFormat("max_completion_tokens" if is_newer else "max_tokens")

    def _explain(self, error: ErrorResponse, request: Request, api: WireFormat) -> ProviderError:
        if isinstance(api, ResponsesFormat) and error.status in (404, 405) and request.tools:
            return ProviderError(
                f"{self.name} takes tools only through the Responses API, which this server lacks. "
                'Use a server that has it, reasoning_effort="none", or tool_calls="text".',
                "fatal",
            )
        return super()._explain(error, request, api)


class ChatFormat(WireFormat):
    """Chat completions. `limit_field` is the name under which the server takes the token limit."""

    name, resource = "chat", "chat.completions"
    stream_fields: ClassVar[Fields] = {"stream": True, "stream_options": {"include_usage": True}}

    def __init__(self, limit_field: str) -> None:
        self._limit_field = limit_field

    def build_body(self, model: str, request: Request, refused: set[str]) -> Fields:
        messages = [self.find_turn(each) or _to_message(each, model) for each in request.messages]
        if NO_REASONING in refused and request.tools:  # DeepSeek wants it on turns that had none
            blank = {"reasoning_content": ""}
            messages = [blank | each if each["role"] == "assistant" else each for each in messages]
        return {
            "model": model,
            "messages": messages,
            self._limit_field: request.max_tokens,
            **({"tools": request.tools} if request.tools else {}),
        }

    def build_settings(
        self, model: str, effort: str | None, response_format: Mapping[str, Any] | None
    ) -> dict[str, Fields]:
        settings = {"cache": {}} if "claude" in model.lower() else build_breakpoint_settings(model)
        given = {"reasoning_effort": effort, "response_format": response_format}
        return settings | {name: {name: value} for name, value in given.items() if value}

    def join_events(self, events: Events) -> dict[str, Any]:
        answer: dict[str, Any] = {}
        choice: dict[str, Any] = {}
        message = _StreamedMessage()
        for event in events:
            if event["type"] == "done":
                break
            add_delta(answer, {key: event.get(key) for key in ("usage", "service_tier")})
            for each in (event.get("choices") or ())[:1]:
                message.add(each.get("delta") or {})
                add_delta(choice, {key: each.get(key) for key in ("finish_reason", "error")})
        else:
            if not (choice.get("finish_reason") or choice.get("error")):
                raise EOFError
        if not (message.fields or choice):
            raise EOFError
        return answer | {"choices": [choice | {"message": message.fields}]}

    def parse_reply(self, answer: dict[str, Any]) -> Reply:
        choice = answer["choices"][0]
        if choice.get("finish_reason") in ("error", "insufficient_system_resource"):
            raise ValueError("the server gave up part-way")
        message = choice["message"]
        calls = tuple(map(_parse_tool_call, message.get("tool_calls") or ()))
        refusal = _read_text(message.get("refusal"))
        reason = "refusal" if refusal else choice.get("finish_reason")
        return Reply(
            text=_read_text(message.get("content")) or refusal,
            finish_reason=parse_finish_reason(reason, calls),
            reasoning=_read_text(message.get("reasoning") or message.get("reasoning_content")),
            tool_calls=calls,
            provider_state=_read_turn(message, calls),
        )


class _StreamedMessage:
    """Adds up the deltas of an assistant's message, in `fields`."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self._calls: dict[int | None, dict[str, Any]] = {}  # by index, and the latest under None

    def add(self, delta: Mapping[str, Any]) -> None:
        rest = dict(delta)
        for each in rest.pop("tool_calls", None) or ():
            self._add_call(each)
        for each in rest.pop("reasoning_details", None) or ():
            self._add_reasoning(each)
        if isinstance(rest.get("content"), list):
            rest["content"] = _read_text(rest["content"])
        add_delta(self.fields, rest)

    def _add_call(self, delta: Mapping[str, Any]) -> None:
        """Gemini gives every call the index 0 or none, so a name with a new id starts a call."""
        index, given = delta.get("index"), delta.get("id")
        call, is_named = self._calls.get(index), (delta.get("function") or {}).get("name")
        if call is None or (is_named and (given != call.get("id") if given else index is None)):
            self.fields.setdefault("tool_calls", []).append(call := {})
        self._calls[index] = self._calls[None] = call
        add_delta(call, {**delta, "id": call.get("id") or given})

    def _add_reasoning(self, delta: Mapping[str, Any]) -> None:
        """OpenRouter splits each block of reasoning into pieces, of which the last is signed."""
        blocks = self.fields.setdefault("reasoning_details", [])
        last = blocks[-1] if blocks else {}
        is_same = all(last.get(key) == delta.get(key) for key in ("type", "index"))
        if not (last and is_same) or last.get("signature") or "data" in last:
            blocks.append({})
        add_delta(blocks[-1], delta)


def _to_message(message: Message, model: str) -> dict[str, Any]:
    if not isinstance(content := message.get("content"), list | tuple):
        return {**remove_state(message)}
    mark = {"cache_control": {"type": "ephemeral"}}
    if takes_breakpoints(model):
        mark = {"prompt_cache_breakpoint": {"mode": "explicit"}}
    parts = [{"type": "text", "text": p["text"], **mark} if p.get("cache") else p for p in content]
    return {**remove_state(message), "content": parts}


def _read_turn(message: Mapping[str, Any], calls: tuple[ToolCall, ...]) -> dict[str, Any] | None:
    """Return the message to send back, if it holds more than its text and its calls."""

    def extras(fields: Mapping[str, Any], *usual: str) -> dict[str, Any]:
        left_out = *usual, *_NOT_SENT_BACK
        return {
            key: value for key, value in fields.items() if key not in left_out and value is not None
        }

    of_message = extras(message, "role", "content", "tool_calls")
    of_calls = [extras(each, "id", "type", "function") for each in message.get("tool_calls") or ()]
    if not (of_message or any(of_calls)):
        return None
    turn = {"role": "assistant", "content": message.get("content"), **of_message}
    written = [call.as_json() | more for call, more in zip(calls, of_calls, strict=True)]
    return turn | {"tool_calls": written} if written else turn


def takes_newer_limit(url: str) -> bool:
    """Other servers may ignore `max_completion_tokens`, which would leave a reply unlimited."""
    return _has_domain(url, "openai.com", "azure.com")


def _has_domain(url: str, *domains: str) -> bool:
    return ".".join((urlsplit(url).hostname or "").split(".")[-2:]) in domains


def _read_text(content: Any) -> str:
    """Return the text of a reply's field, which may be a string, a list of parts or null."""
    return "".join(part["text"] for part in content_parts(content) if part.get("type") == "text")


def _parse_tool_call(call: Mapping[str, Any]) -> ToolCall:
    arguments = call["function"].get("arguments") or "{}"
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(call.get("id") or "", call["function"]["name"], written)


class ResponsesFormat(WireFormat):
    """The Responses API, without which OpenAI's newer models take no tools.

    Nothing is stored on the server. Each request carries the earlier reasoning, encrypted.
    """

    name = resource = "responses"

    def build_body(self, model: str, request: Request, refused: set[str]) -> Fields:
        return {
            "model": model,
            "input": [item for message in request.messages for item in self._to_items(message)],
            "max_output_tokens": max(request.max_tokens or 0, MIN_OUTPUT_TOKENS),
            "store": False,
            **({"tools": [*map(_to_tool, request.tools)]} if request.tools else {}),
        }

    def build_settings(
        self, model: str, effort: str | None, response_format: Mapping[str, Any] | None
    ) -> dict[str, Fields]:
        settings = build_breakpoint_settings(model)
        settings["include"] = {"include": ["reasoning.encrypted_content"]}
        if effort:
            settings["reasoning_effort"] = {"reasoning": {"effort": effort}}
        if response_format:
            flat = {"type": response_format["type"], **response_format.get("json_schema", {})}
            settings["response_format"] = {"text": {"format": flat}}
        return settings

    def join_events(self, events: Events) -> dict[str, Any]:
        items = []
        for event in events:
            if event["type"] == "response.output_item.done":
                items.append(event["item"])
            elif event["type"] in _LAST_EVENTS:
                return {**event["response"], "output": items or event["response"].get("output")}
        raise EOFError

    def parse_reply(self, answer: dict[str, Any]) -> Reply:
        if answer.get("status") in ("failed", "cancelled"):
            raise ValueError("the server gave up part-way")
        items = [*answer["output"]]

        def read(kind: str, field: str, key: str) -> list[str]:
            lists = (item.get(field) or () for item in items if item["type"] == kind)
            return [part[key] for parts in lists for part in parts if part.get(key)]

        calls = tuple(
            ToolCall(item["call_id"], item["name"], item.get("arguments") or "{}")
            for item in items
            if item["type"] == "function_call"
        )
        refusal = "".join(read("message", "content", "refusal"))
        reason = (answer.get("incomplete_details") or {}).get("reason")
        if answer.get("status") == "incomplete" and reason != "content_filter":
            reason = "length"
        thoughts = read("reasoning", "content", "text") or read("reasoning", "summary", "text")
        return Reply(
            text=_read_answer(items) or refusal,
            finish_reason=parse_finish_reason("refusal" if refusal else reason, calls),
            reasoning="\n".join(thoughts),
            tool_calls=calls,
            provider_state=items,
        )

    def _to_items(self, message: Message) -> Iterator[Mapping[str, Any]]:
        role, parts = message["role"], content_parts(message.get("content"))
        if turn := self.find_turn(message):
            yield from turn
        elif role == "assistant":
            if text := message_text(message):
                yield {"role": role, "content": text}
            for call in message.get("tool_calls") or ():
                yield {"type": "function_call", "call_id": call["id"], **call["function"]}
        else:
            is_plain = not isinstance(message.get("content"), list | tuple)
            content = message_text(message) if is_plain else [*map(_to_part, parts)]
            if role == "tool":
                result = {"call_id": message["tool_call_id"], "output": content}
                yield {"type": "function_call_output", **result}
            else:
                yield {"role": role, "content": content}


def _read_answer(items: list[dict[str, Any]]) -> str:
    """Return the text of the final answer, or else of the commentary that comes before one."""
    messages = [item for item in items if item["type"] == "message"]
    final = [each for each in messages if each.get("phase") != "commentary"]
    return "".join(map(message_text, final or messages))


def _to_part(part: Mapping[str, Any]) -> dict[str, Any]:
    if part["type"] == "image_url":
        image = part["image_url"]
        detail = image.get("detail", "auto")
        return {"type": "input_image", "image_url": image["url"], "detail": detail}
    mark = {"mode": "explicit"} if part.get("cache") else part.get("prompt_cache_breakpoint")
    text = {"type": "input_text", "text": part["text"]}
    return text | {"prompt_cache_breakpoint": mark} if mark else text


def _to_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """This API is strict by default, which would make every optional argument a required one."""
    return {"type": "function", "strict": False, "parameters": None, **tool["function"]}


class TruncationCheck:
    """Detects that a server dropped part of a prompt, from the tokens that it counted.

    Ollama drops the oldest messages of a chat that does not fit, and cuts a single message to the
    window or to half of it. A low count alone proves nothing, since some servers leave cached
    tokens out. So the count must also be one of those sizes, or the text must fill the window.
    """

    def __init__(self, model: str, url: str) -> None:
        self._model, self._url = model, url
        self.may_be_ollama = url.startswith("http://")
        self._counts: dict[int, float] = {}

    def check(self, request: Request, reply: Reply) -> None:
        """Raise a fatal error if the reply is to a truncated prompt."""
        counted, texts = reply.usage.input_tokens, tuple(map(message_text, request.messages))
        if not counted:
            return
        least = self._count_least(request, texts)
        if len(self._counts) >= MAX_CHATS:
            self._counts.clear()
        self._counts[hash(texts)] = max(counted, least)
        if max(counted, least) < MIN_WINDOW:
            return
        window = self._read_window()
        sizes = [window, window // 2] if window else USUAL_WINDOWS
        is_cut_size = any(abs(counted - size) <= KEPT_TOKENS for size in sizes)
        overflows = bool(window and least > 0.8 * window)
        is_full = bool(window and abs(counted - window) <= KEPT_TOKENS)
        if is_full or (counted < least and (is_cut_size or overflows)):
            needed = 2 ** int(2 * max(least, counted, window or 0) - 1).bit_length()
            raise ProviderError(
                f"The server truncated a prompt to fit its context window: {self._model} read only "
                f"{counted:,} tokens of {sum(map(len, texts)):,} characters. Raise the window. For "
                f"Ollama, restart it with OLLAMA_CONTEXT_LENGTH={needed}, or set num_ctx in the "
                "model's Modelfile.",
                "fatal",
                maybe_billed=True,
            )

    def _count_least(self, request: Request, texts: tuple[str, ...]) -> float:
        """Return a low estimate of a chat's tokens, from the count of its last turn if known."""
        messages = request.messages
        turn = max((i for i, each in enumerate(messages) if each["role"] == "assistant"), default=0)
        # Chat templates drop earlier reasoning at a user's turn, so the count may rightly fall.
        may_fall = messages[-1]["role"] == "user" and any("provider_state" in m for m in messages)
        if may_fall or (before := self._counts.get(hash(texts[:turn]))) is None:
            turn, before = 0, 0.0
        return before + sum(map(_estimate_least_tokens, texts[turn:]))

    def _read_window(self) -> int | None:
        """Ask Ollama for the loaded model's window. Another server is asked only once."""
        import httpx2

        if not self.may_be_ollama:
            return None
        url = urlsplit(self._url)
        url = url._replace(path=re.sub(r"/v1(/.*)?$|/$", "", url.path) + "/api/ps", query="")
        names = (self._model.lower(), f"{self._model.lower()}:latest")
        with suppress(httpx2.HTTPError, AttributeError, LookupError, TypeError, ValueError):
            loaded = httpx2.get(url.geturl(), timeout=5, verify=url.scheme == "https").json()
            found = (each for each in loaded["models"] if each["name"].lower() in names)
            return next((int(each["context_length"]) for each in found), None)
        self.may_be_ollama = False
        return None


def _estimate_least_tokens(text: str) -> float:
    """Count words and marks, or else letters. This is a little below the true count of prose."""
    words, letters = _WORD.subn("", text)[1], len(text) - len(_WORD.sub("", text))
    ideographs = _IDEOGRAPH.subn("", text)[1]
    pieces = words + _CLOSING_MARK.subn("", text)[1]
    by_length = (letters - ideographs) / 5 + ideographs / 2
    return min(1.05 * max(pieces, by_length), 0.95 * len(text.encode(errors="replace")) / 4)
