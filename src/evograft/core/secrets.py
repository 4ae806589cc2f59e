"""Keeps keys out of everything that is saved or shown."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping

SHORTEST_SECRET = 12  # shorter values are placeholders such as "none", and occur in ordinary text
_SECRET_NAME = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD)($|_)", re.IGNORECASE)
_known: list[str] = []  # the longest first, lest a part of one be left


def remember_secret(secret: str | None) -> None:
    if secret and len(secret) >= SHORTEST_SECRET:
        forms = {secret, repr(secret)[1:-1]}
        for _ in range(2):  # a reply is saved as JSON, and may itself be JSON
            forms |= {json.dumps(form)[1:-1] for form in forms}
        share_secrets(forms)


def known_secrets() -> list[str]:
    """Each in all its forms, for `share_secrets` in another process."""
    return [*_known]


def share_secrets(forms: Iterable[str]) -> None:
    global _known
    _known = sorted({*_known, *forms}, key=len, reverse=True)


def names_a_secret(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def remember_secrets_in(environment: Mapping[str, str]) -> None:
    for name, value in environment.items():
        if names_a_secret(name) and not value.startswith("/"):
            remember_secret(value)


def redact(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, "[redacted]")
    return text


def redact_bytes(data: bytes) -> bytes:
    return redact(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
