"""The provider for OpenAI's chat completions API, which most other servers offer too."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from evograft.core.attachments import content_parts
from evograft.core.chat import Reply, Request, ToolCall
from evograft.core.errors import InputError
from evograft.core.retries import Retries
from evograft.models.base import Model, parse_finish_reason
from evograft.models.hosted import DEFAULT_TIMEOUT, ErrorResponse
from evograft.models.prices import Price, TokenCounts, price_tokens
from evograft.models.providers.sdk import SdkModel, ServerConfig

DEFAULT_URL = "https://api.openai.com/v1"
_UNSUPPORTED = re.compile(r"unsupported|not supported|unrecogni[sz]ed|unknown|not permitted", re.I)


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
        timeout: Seconds for one whole attempt.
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
    sdk, client_class, route = "openai", "OpenAI", "/chat/completions"

    def _get_resource(self, client: Any) -> Any:
        return client.chat.completions

    def _build_body(self, request: Request) -> dict[str, Any]:
        usual, other = self._limit_fields()
        return {
            "model": self.name,
            "messages": request.messages,
            other if usual in self._refused else usual: request.max_tokens,
            **({"tools": request.tools} if request.tools else {}),
        }

    def _limit_fields(self) -> tuple[str, str]:
        """Return the field for the token limit, and the one to use if that is refused.

        Some other servers ignore OpenAI's newer field, which would leave a reply unlimited.
        """
        if _has_domain(self._server.url, "openai.com", "azure.com"):
            return "max_completion_tokens", "max_tokens"
        return "max_tokens", "max_completion_tokens"

    def _find_refused(self, error: ErrorResponse, sent: Mapping[str, Any]) -> str | None:
        usual, _ = self._limit_fields()
        # A limit that is too large is rejected too, but the other field would not fix that.
        if usual in sent and error.rejects(usual) and _UNSUPPORTED.search(str(error.detail)):
            return usual
        return super()._find_refused(error, sent)

    def _parse_reply(self, answer: dict[str, Any]) -> Reply:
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
            usage=price_tokens(_parse_tokens(answer.get("usage") or {}), self._price),
            reasoning=_read_text(message.get("reasoning") or message.get("reasoning_content")),
            tool_calls=calls,
        )


def _has_domain(url: str, *domains: str) -> bool:
    return ".".join((urlsplit(url).hostname or "").split(".")[-2:]) in domains


def _read_text(content: Any) -> str:
    """Return the text of a reply's field, which may be a string, a list of parts or null."""
    return "".join(part["text"] for part in content_parts(content) if part.get("type") == "text")


def _parse_tool_call(call: Mapping[str, Any]) -> ToolCall:
    arguments = call["function"].get("arguments") or "{}"
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(call.get("id") or "", call["function"]["name"], written)


def _parse_tokens(usage: Mapping[str, Any]) -> TokenCounts | None:
    prompt, completion = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if not prompt or completion is None:  # no prompt is empty, so 0 means not counted
        return None
    details = usage.get("prompt_tokens_details") or {}
    read = min(details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0, prompt)
    written = min(details.get("cache_write_tokens") or 0, prompt - read)
    # Some gateways count reasoning in the total alone.
    return TokenCounts(
        prompt, max(completion, (usage.get("total_tokens") or 0) - prompt), read, written
    )
