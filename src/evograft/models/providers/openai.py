"""OpenAI's chat completions API, which most other servers speak too."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from evograft.core.chat import Reply, Request, ToolCall
from evograft.core.errors import InputError
from evograft.core.retries import Retries
from evograft.models.base import DEFAULT_MAX_TOKENS, Model, content_text, parse_finish_reason
from evograft.models.hosted import DEFAULT_TIMEOUT, ErrorResponse, HostedModel, ServerConfig
from evograft.models.prices import Price, TokenCounts, price_tokens

DEFAULT_URL = "https://api.openai.com/v1"
_UNSUPPORTED = re.compile(r"unsupported|not supported|unrecogni[sz]ed|unknown|not permitted", re.I)


class OpenAIModel(HostedModel):
    sdk, client_class, route = "openai", "OpenAI", "/chat/completions"

    def _resource(self, client: Any) -> Any:
        return client.chat.completions

    def _body(self, request: Request) -> dict[str, Any]:
        usual, other = self._limit_fields()
        return {
            "model": self.name,
            "messages": request.messages,
            other if usual in self._refused else usual: self._token_limit(request),
            **({"tools": request.tools} if request.tools else {}),
        }

    def _limit_fields(self) -> tuple[str, str]:
        """Some other servers ignore OpenAI's newer name, which would leave a reply unlimited."""
        if _host_is(self._server.url, "openai.com", "azure.com"):
            return "max_completion_tokens", "max_tokens"
        return "max_tokens", "max_completion_tokens"

    def _refused_parameter(self, failure: ErrorResponse, sent: Mapping[str, Any]) -> str | None:
        usual, _ = self._limit_fields()
        # A limit that is merely too large is named too, and another field would not mend that.
        if usual in sent and failure.names(usual) and _UNSUPPORTED.search(str(failure.detail)):
            return usual
        return super()._refused_parameter(failure, sent)

    def _reply(self, answer: dict[str, Any]) -> Reply:
        choice = answer["choices"][0]
        if choice.get("finish_reason") in ("error", "insufficient_system_resource"):
            raise ValueError("the server gave up part-way")
        message = choice["message"]
        calls = tuple(map(_tool_call, message.get("tool_calls") or ()))
        refusal = content_text(message.get("refusal"))
        return Reply(
            text=content_text(message.get("content")) or refusal,
            finish_reason="refusal"
            if refusal
            else parse_finish_reason(choice.get("finish_reason"), calls),
            usage=price_tokens(_tokens(answer.get("usage") or {}), self._price),
            reasoning=content_text(message.get("reasoning") or message.get("reasoning_content")),
            tool_calls=calls,
        )


def openai_compatible(
    model: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    temperature: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    price: Price | None = None,
    retries: Retries | None = None,
    headers: Mapping[str, str] | None = None,
    extra_body: Mapping[str, Any] | None = None,
) -> Model:
    """A model on any server that speaks OpenAI's chat completions.

    `base_url` and `api_key` default to OPENAI_BASE_URL and OPENAI_API_KEY. `timeout` is for one
    whole attempt, in seconds. `extra_body` adds parameters, such as `seed`, to every request.
    """
    if not find_spec("openai"):
        raise InputError("This model needs the `openai` package. Run: pip install openai")
    server = ServerConfig.find("OPENAI", DEFAULT_URL, base_url, api_key, timeout, headers)
    if _host_is(server.url, "openai.com"):
        server.require_key()
    return OpenAIModel(
        model,
        server,
        max_tokens=max_tokens,
        temperature=temperature,
        price=price,
        retries=retries,
        extra_body=extra_body,
    )


def _host_is(url: str, *domains: str) -> bool:
    return ".".join((urlsplit(url).hostname or "").split(".")[-2:]) in domains


def _tool_call(call: Mapping[str, Any]) -> ToolCall:
    arguments = call["function"].get("arguments") or "{}"
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(call.get("id") or "", call["function"]["name"], written)


def _tokens(usage: Mapping[str, Any]) -> TokenCounts | None:
    prompt, completion = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if not prompt or completion is None:  # no prompt is empty, so a zero stands for "not counted"
        return None
    details = usage.get("prompt_tokens_details") or {}
    read = min(details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0, prompt)
    written = min(details.get("cache_write_tokens") or 0, prompt - read)
    # Some gateways count reasoning in the total alone.
    return TokenCounts(
        prompt, max(completion, (usage.get("total_tokens") or 0) - prompt), read, written
    )
