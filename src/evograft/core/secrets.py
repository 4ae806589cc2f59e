"""Keeps keys out of everything that is saved, shown or sent to a model."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote, unquote_plus

from evograft.core.errors import Rejected

REDACTED = "[redacted]"
SHORTEST_SECRET = 12  # shorter values may be placeholders such as "none", and occur in any text
SHORTEST_RANDOM = 8  # a key of letters and digits this long does not occur by chance
SHORTEST_KEY = 3

# Patterns for credentials that are told by their form, in a row or in a file.
PROVIDER_KEY = (
    r"(?<![\w-])(?:(?:[sr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|AIza)[\w-]{20,200}"
    r"|A[KS]IA[A-Z\d]{16})"
)
WEB_TOKEN = r"(?<![\w-])eyJ[\w-]{10,200}\.eyJ[\w-]{10,200}"
URL_PASSWORD = r"://[^\s:/@]{0,200}:([^\s/@]{4,200})@"
BEARER_TOKEN = r"(?i:(?<![a-z])bearer) [\"']?([^\s\"',;]{6,200})"

_SECRET_NAME = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD)($|_)", re.IGNORECASE)
_CREDENTIAL_NAME = re.compile(r"(^|_)(API_?KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
# The key of a record, or a setting that describes a secret, such as S3_KEY_PREFIX or TOKEN_URL.
_SETTING_NAME = re.compile(
    r"""(^|_)(CACHE|SORT|PARTITION|PRIMARY|FOREIGN|ROUTING|SHARD|RANGE|INDEX|GROUP|ROW|OBJECT|S3
        |BUCKET|PROJECT|ISSUE|TENANT|QUEUE|TOPIC|FEATURE|FLAG|LABEL|METRIC|LOOKUP|JSON)_KEY$
    |_(PREFIX|SUFFIX|NAME|NAMESPACE|ALIAS|ID|TYPE|KIND|FORMAT|PATTERN|TEMPLATE|FIELD|COLUMN|HEADER
        |PATH|FILE|DIR|URL|URI|ENDPOINT|HOST|REGION|BUCKET|TABLE|RING|VAULT|STORE|BACKEND|PROVIDER
        |POLICY|MODE|MODEL|METHOD|STRATEGY|ALGORITHM|SCOPES?|ISSUER|AUDIENCE|VERSION|LIMIT)$""",
    re.IGNORECASE | re.VERBOSE,
)
_WORD = re.compile(r"[A-Za-z]?[a-z]{0,15}([A-Z][a-z]{2,15}){0,3}|[A-Z]{1,15}|\d{1,8}|\w{1,4}")
_URL_PASSWORD = re.compile(r"(://[^/?@:\s]*:)([^/?@\s]+)(?=@)")
_URL_PARAMETER = re.compile(r"([?&]([^?&=\s]+)=)([^&\s]+)")
_KEY_PARAMETER = re.compile(r"key|token|secret|passw|auth|credential|^(sig|signature|code)$", re.I)

_known: list[str] = []  # the longest first, lest a part of one be left
_short: frozenset[str] = frozenset()  # keys that only error messages are searched for


def remember_secret(secret: str | None) -> None:
    """Have a key redacted from now on: everywhere, or only in errors if it is short and plain."""
    global _short
    if not secret or len(secret) < SHORTEST_KEY:
        return
    forms = {secret, repr(secret)[1:-1], quote(secret, safe="", errors="replace")}
    for _ in range(2):  # a reply is saved as JSON, and may itself be JSON
        forms |= {json.dumps(form)[1:-1] for form in forms}
    if len(secret) >= SHORTEST_SECRET or (len(secret) >= SHORTEST_RANDOM and is_random(secret)):
        share_secrets(forms)
    else:
        _short |= forms


def known_secrets() -> list[str]:
    """Each in all its forms, for `share_secrets` in another process."""
    return [*_known]


def share_secrets(forms: Iterable[str]) -> None:
    global _known
    _known = sorted({*_known, *forms}, key=len, reverse=True)


def names_a_secret(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def names_a_setting(variable: str) -> bool:
    return bool(_SETTING_NAME.search(variable))


def remember_secrets_in(environment: Mapping[str, str]) -> None:
    """Remember the values of variables that are named like secrets, but for plain settings."""
    for name, value in environment.items():
        if not names_a_secret(name) or value.startswith("/"):
            continue
        if names_a_setting(name) and _is_plain(value):
            continue
        if len(value) >= SHORTEST_SECRET or _CREDENTIAL_NAME.search(name):
            remember_secret(value)


def hide_keys_in_url(url: str) -> str:
    """Remember the password and the keys in a URL, and return it without them."""

    def hidden(opening: str, key: str) -> str:
        for form in (key, unquote(key), unquote_plus(key)):
            remember_secret(form)
        return opening + REDACTED

    url = _URL_PASSWORD.sub(lambda found: hidden(found[1], found[2]), url)
    return _URL_PARAMETER.sub(
        lambda found: hidden(found[1], found[3]) if _KEY_PARAMETER.search(found[2]) else found[0],
        url,
    )


def redact(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, REDACTED)
    return text


def refuse_secret_in(proposal: str) -> None:
    """Reject a reply that holds a secret. Redacted, it would be measured as nobody wrote it."""
    if redact(proposal) != proposal:
        raise Rejected("private_data", "it holds a key, or a password from the environment")


def redact_error(message: str) -> str:
    """Redact short keys too, since a server that refuses a key often repeats it."""
    if not _short:
        return redact(message)
    keys = "|".join(map(re.escape, sorted(_short, key=len, reverse=True)))
    return re.sub(rf"(?<![^\W_])(?:{keys})(?![^\W_])", REDACTED, redact(message))


def redact_bytes(data: bytes) -> bytes:
    return redact(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _is_plain(value: str) -> bool:
    """Whether a value is made of words, small numbers and separators."""
    return all(_WORD.fullmatch(part) for part in re.split(r"[\W_]+", value))


def is_random(value: str) -> bool:
    return any(map(str.isalpha, value)) and not _is_plain(value)
