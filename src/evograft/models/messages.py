"""The text of messages and of replies."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from evograft.core.chat import Reply, Request
from evograft.core.errors import ProviderError

LARGEST_REPLY = 16 * 2**20  # bytes
THINK, END_THINK = "<think>", "</think>"


def text_of(content: Any) -> str:
    """A message's content may be text, a list of parts, or null."""
    if isinstance(content, list | tuple):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return "" if content is None else str(content)


def prompt_of(request: Request) -> str:
    return "\n\n".join(text_of(message.get("content")) for message in request.messages)


def tidied(reply: Reply) -> Reply:
    """Move inline reasoning out of the answer, and make both safe to save as UTF-8."""
    thought, answer = _split_reasoning(reply.text)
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


def _split_reasoning(text: str) -> tuple[str, str]:
    before, closed, after = text.partition(END_THINK)
    opened = before.lstrip().startswith(THINK)
    # A pair of tags further in belongs to the answer, as in a prompt that asks for them.
    if opened or (closed and THINK not in before):
        return before.strip().removeprefix(THINK).strip(), after.lstrip()
    return "", text
