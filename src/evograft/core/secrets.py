"""Keeps keys out of everything that is saved, shown or sent to a model."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote, unquote, unquote_plus

from evograft.core.errors import Rejected

REDACTED = "[redacted]"
SHORTEST_SECRET = 12  # shorter values may be placeholders such as "none", and occur in any text
SHORTEST_RANDOM = 8  # a key of letters and digits this long does not occur by chance
SHORTEST_KEY = 3
SCANNED_BYTES = 2**21  # of a file: more than the longest text that a model can be shown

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

_SECRET_FILE = re.compile(
    r"""\.env.* | .+\.env(\.(?!py$|[cm]?[jt]s$|d\.ts$)\w+)?
    | id_(rsa|dsa|ecdsa|ed25519)([_.-][\w.-]*)?(?<!\.pub)
    | (?!ca-?(cert|bundle|certificates)\.pem$)
      .+\.(key|pem|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|ovpn|tfvars|tfstate(\.backup)?)
    | [._](netrc|npmrc|pypirc|pgpass|htpasswd|git-credentials|dockercfg|s3cfg|boto|my\.cnf)
    | kubeconfig
    | (.*[._-])?(secrets?|credentials?|creds|passwords?|(api|access|private)[_-]?keys?
        |(access|auth|refresh)[_-]?tokens?|client_secret_.*|service[_-]?account([_-]?key)?)
      (\.(json|ya?ml|toml|ini|cfg|conf|properties|xml|txt|csv))?(\.(bak|old|orig)|~)?
    | \.?token(\.(json|txt|pickle))?""",
    re.IGNORECASE | re.VERBOSE,
)
_SECRET_FOLDERS = {".ssh", ".aws", ".gnupg", ".kube", ".azure"}
_SETTINGS_FILE = re.compile(r"|\.(json|ya?ml|toml|ini|cfg|conf|properties|sh)", re.IGNORECASE)
_DATABASES = (".sqlite", ".sqlite3", ".db", "-wal", "-shm")
# A header alone is not a key: code that reads keys holds it too.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:(?:\r?\n|\\r|\\n){1,4} {0,40}[\w+/]{3}| ?[\w+/]{40})"
)
_PROVIDER_KEY = re.compile(
    r"(?<![\w-])(?:(?:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|hf_|xox[a-z]-|AIza)"
    r"([\w-]{20,200})|A[KS]IA([A-Z0-9]{16})\b)",
    re.ASCII,
)
_SETTING = re.compile(
    r"""(?:password|passwd|secret|token|(?:api|access|secret|private|account)[_-]?key)["']?
        [ \t]{0,40}[:=][ \t]{0,40}["']?([\w+/=!@#^&*.~-]{8,200})(?=["'\s,;]|$)
    | ://[^\s/:@]{1,200}:([\w+=!^&*.~%-]{8,200})@""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
_PLACEHOLDER = re.compile(r"example|your|dummy|change_?me|x{6}|\*{4}|\.{3}", re.IGNORECASE)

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
    if len(secret) >= SHORTEST_SECRET or (len(secret) >= SHORTEST_RANDOM and _is_random(secret)):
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


def remember_secrets_in(environment: Mapping[str, str]) -> None:
    """Remember the values of variables that are named like secrets, but for plain settings."""
    for name, value in environment.items():
        if not names_a_secret(name) or value.startswith("/"):
            continue
        if _SETTING_NAME.search(name) and _is_plain(value):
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


def is_secret_file(path: Path) -> bool:
    """Whether a file holds credentials, by its name, that of the file it links to, or its content.

    The content counts if it has a private key or a provider's key or, in a file of settings, a
    password or token that is not plain words.
    """
    if os.path.exists(path / "__init__.py"):  # a package, whatever its name
        return False
    real = Path(os.path.realpath(path))
    if any(
        _SECRET_FILE.fullmatch(each.name) or _is_in_secret_folder(each) for each in (path, real)
    ):
        return True
    text = _opening_text(real)
    if _PRIVATE_KEY.search(text):
        return True
    is_settings = bool(_SETTINGS_FILE.fullmatch(path.suffix))
    return any(
        not _PLACEHOLDER.search(value := found[1] or found[2]) and _is_random(value)
        for pattern in (_PROVIDER_KEY, *[_SETTING] * is_settings)
        for found in pattern.finditer(text)
    )


def _is_in_secret_folder(path: Path) -> bool:
    if path.parent.name.lower() in ("secrets", "credentials"):  # which may be a package's name
        return bool(_SETTINGS_FILE.fullmatch(path.suffix.replace(".txt", "")))
    named = path.parent.name in (".secrets", ".env", ".envs", ".docker")
    return named or not _SECRET_FOLDERS.isdisjoint(path.parts)


def _opening_text(path: Path) -> str:
    """The ASCII in a file, whether it is UTF-8 or UTF-16."""
    # Closing a database would drop the locks that SQLite holds on it in this process.
    if not os.path.isfile(path) or path.name.endswith(_DATABASES) or os.path.exists(f"{path}-wal"):
        return ""
    try:
        with path.open("rb") as stream:
            return stream.read(SCANNED_BYTES).replace(b"\0", b"").decode("latin-1")
    except OSError:  # whoever reads it next says why it cannot be read
        return ""


def _is_plain(value: str) -> bool:
    """Whether a value is made of words, small numbers and separators."""
    return all(_WORD.fullmatch(part) for part in re.split(r"[\W_]+", value))


def _is_random(value: str) -> bool:
    return any(map(str.isalpha, value)) and not _is_plain(value)
