"""Detects that a server dropped part of a prompt to fit its context window, as Ollama does."""

from __future__ import annotations

import re
import string
from contextlib import suppress
from urllib.parse import urlsplit

from evograft.core.attachments import message_text
from evograft.core.chat import Reply, Request
from evograft.core.errors import ProviderError

MIN_TOKENS = 1_000  # below any window
MAX_CHATS = 10_000  # whose last count is remembered
USUAL_WINDOWS = [2**power for power in range(11, 19)]
SLACK = 5  # Ollama keeps up to this many tokens from the start, beside the end of the prompt
_WORD = re.compile(rf"[^\s{re.escape(string.punctuation)}\u2010-\u2bff]+")
_CLOSING_MARK = re.compile(rf"[{re.escape(string.punctuation)}]\s")
_IDEOGRAPH = re.compile(r"[\u3400-\u9fff]")


class TruncationCheck:
    """Compares the tokens that a server counted in a prompt with the text that was sent.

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
        if max(counted, least) < MIN_TOKENS:
            return
        window = self._read_window()
        sizes = [window, window // 2] if window else USUAL_WINDOWS
        is_cut_size = any(abs(counted - size) <= SLACK for size in sizes)
        overflows = bool(window and least > 0.8 * window)
        is_full = bool(window and abs(counted - window) <= SLACK)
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
