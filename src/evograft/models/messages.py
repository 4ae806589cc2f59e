"""The text of messages and of replies."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

from evograft.core.chat import Reply, Request, ToolCall
from evograft.core.errors import ProviderError
from evograft.core.reasoning import split_reasoning

LARGEST_REPLY = 16 * 2**20  # bytes


def text_of(content: Any) -> str:
    """A message's content may be text, a list of parts, or null."""
    if isinstance(content, list | tuple):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return "" if content is None else str(content)


def prompt_of(request: Request) -> str:
    return "\n\n".join(text_of(message.get("content")) for message in request.messages)


def finish_reason(
    reported: object, calls: tuple[ToolCall, ...]
) -> Literal["stop", "length", "tool_calls", "refusal"]:
    """Ours for OpenAI's or Anthropic's. One that we do not know counts as a normal stop."""
    if reported in ("length", "max_tokens", "model_context_window_exceeded"):
        return "length"
    if reported in ("content_filter", "refusal", "schema_enforcement_failed"):
        return "refusal"
    return "tool_calls" if calls else "stop"


def tidied(reply: Reply) -> Reply:
    """Move inline reasoning out of the answer, and make both safe to save as UTF-8."""
    answer, thought = split_reasoning(reply.text)
    reasoning = "\n".join(part for part in (reply.reasoning, thought) if part)
    return replace(reply, text=encodable(answer), reasoning=encodable(reasoning))


def encodable(text: str) -> str:
    """JSON can carry half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def reply_too_large(name: str) -> ProviderError:
    return ProviderError(
        f"The reply from {name} is over the limit of {LARGEST_REPLY // 2**20} MiB. "
        "Ask for a shorter one.",
        "request",
        maybe_billed=True,
    )


def too_slow(name: str, timeout: float) -> ProviderError:
    return ProviderError(
        f"{name} did not answer within {timeout:g} s. "
        "If it is only slow, raise the model's `timeout`.",
        maybe_billed=True,
    )
