"""Keeps keys and passwords out of everything that is saved, shown or sent to a model."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from urllib.parse import quote, unquote, unquote_plus

from evograft.core.errors import Rejected
from evograft.core.text import one_line

# Credentials that are recognised by their format, in a row or in a file.
PROVIDER_KEY = (
    r"(?<![\w-])(?:(?:[sr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|AIza)[\w-]{20,200}"
    r"|A[KS]IA[A-Z\d]{16})"
)
WEB_TOKEN = r"(?<![\w-])eyJ[\w-]{10,200}\.eyJ[\w-]{10,200}"
URL_PASSWORD = r"://[^\s:/@]{0,200}:([^\s/@]{4,200})@"
BEARER_TOKEN = r"(?i:(?<![a-z])bearer) [\"']?([^\s\"',;]{6,200})"


# Redaction

REDACTED = "[redacted]"
MIN_SECRET_CHARS = 12  # shorter values may be placeholders such as "none", and occur in any text
MIN_RANDOM_CHARS = 8  # a key of letters and digits this long does not occur by chance
MIN_KEY_CHARS = 3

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
_PLAIN_WORD = re.compile(r"[A-Za-z]?[a-z]{0,15}([A-Z][a-z]{2,15}){0,3}|[A-Z]{1,15}|\d{1,8}|\w{1,4}")
_URL_PASSWORD = re.compile(r"(://[^/?@:\s]*:)([^/?@\s]+)(?=@)")
_URL_PARAMETER = re.compile(r"([?&#]([^?&#=\s]+)=)((?:[^&#\s]|#(?!\w+=))+)")
_KEY_PARAMETER = re.compile(r"key|token|secret|passw|auth|credential|^(sig|signature|code)$", re.I)

_known: list[str] = []  # longest first, so that redacting one never leaves part of another
_short: frozenset[str] = frozenset()  # short keys, which are redacted only in error messages


def remember_secret(secret: str | None) -> None:
    """Redact this key from now on: everywhere, or only in errors if it is short and plain."""
    global _short
    if not secret or len(secret) < MIN_KEY_CHARS or secret == "none":  # which stands for no key
        return
    encodings = {secret, repr(secret)[1:-1], quote(secret, safe="", errors="replace")}
    for _ in range(2):  # a reply is saved as JSON, and may itself be JSON
        encodings |= {json.dumps(text)[1:-1] for text in encodings}
    if len(secret) >= MIN_SECRET_CHARS or (
        len(secret) >= MIN_RANDOM_CHARS and looks_random(secret)
    ):
        add_known_secrets(encodings)
    else:
        _short |= encodings


def remember_env_secrets(environment: Mapping[str, str]) -> None:
    """Remember the values of variables that are named like secrets, except for plain settings."""
    for name, value in environment.items():
        if not is_secret_name(name) or value.startswith("/"):
            continue
        if is_setting_name(name) and _is_plain_text(value):
            continue
        if len(value) >= MIN_SECRET_CHARS or _CREDENTIAL_NAME.search(name):
            remember_secret(value)


def remember_header_secrets(headers: Mapping[str, str]) -> None:
    """Remember the credentials among HTTP headers, by their names or their schemes."""
    for name, value in headers.items():
        name = name.strip().upper().replace("-", "_")
        scheme, _, key = value.strip().rpartition(" ")
        if scheme.lower() in ("bearer", "basic") or name.endswith(("AUTH", "AUTHORIZATION")):
            remember_secret(key)
        elif name == "COOKIE":
            remember_secret(value.strip())
        else:
            remember_env_secrets({name: key})


def parse_header_lines(text: str) -> dict[str, str]:
    """Read headers as the SDKs' `*_CUSTOM_HEADERS` variables hold them, one to a line."""
    lines = (line.partition(":") for line in text.split("\n"))
    return {name.strip(): value.strip() for name, colon, value in lines if colon}


def known_secrets() -> list[str]:
    """List every encoding of every secret, for `add_known_secrets` in another process."""
    return [*_known]


def add_known_secrets(secrets: Iterable[str]) -> None:
    global _known
    _known = sorted({*_known, *secrets}, key=len, reverse=True)


def redact(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, REDACTED)
    return text


def redact_error(message: str) -> str:
    """Redact an error message, including short keys, since servers often repeat a refused key."""
    if not _short:
        return redact(message)
    keys = "|".join(map(re.escape, sorted(_short, key=len, reverse=True)))
    return re.sub(rf"(?<![^\W_])(?:{keys})(?![^\W_])", REDACTED, redact(message))


def quote_error(error: object, limit: int = 500) -> str:
    """Return an error, or a server's words, for a message: redacted, short and on one line."""
    return one_line(redact_error(str(error)), limit)


def redact_bytes(data: bytes) -> bytes:
    return redact(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def redact_url(url: str) -> str:
    """Remember the password and the keys in a URL, and return the URL with them redacted."""

    def hide(prefix: str, key: str) -> str:
        for form in (key, unquote(key), unquote_plus(key)):
            remember_secret(form)
        return prefix + REDACTED

    url = _URL_PASSWORD.sub(lambda found: hide(found[1], found[2]), url)
    return _URL_PARAMETER.sub(
        lambda found: hide(found[1], found[3]) if _KEY_PARAMETER.search(found[2]) else found[0],
        url,
    )


def reject_if_secret(proposal: str) -> None:
    """Reject a proposal that holds a secret, since redacting it would change what is measured."""
    if redact(proposal) != proposal:
        raise Rejected("private_data", "it holds a key, or a password from the environment")


def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def is_setting_name(variable: str) -> bool:
    return bool(_SETTING_NAME.search(variable))


def looks_random(value: str) -> bool:
    return any(map(str.isalpha, value)) and not _is_plain_text(value)


def _is_plain_text(value: str) -> bool:
    """Return whether a value consists of words, small numbers and separators."""
    return all(_PLAIN_WORD.fullmatch(part) for part in re.split(r"[\W_]+", value))


# Files that hold credentials

SCANNED_BYTES = 2**21  # per file; more than the longest text that a model can be shown
MIN_PASSWORD_CHARS, MIN_GENERATED_CHARS = 8, 16
MAX_KEYS_PER_NAME = 5  # more values under a name such as `key` or `token` are a column of data

_SECRET_FILE = re.compile(
    r"""\.env.* | .+\.env(\.(?!py$|[cm]?[jt]s$|d\.ts$)\w+)?
    | id_(rsa|dsa|ecdsa|ed25519)([_.-][\w.-]*)?(?<!\.pub)
    | (?!ca-?(cert|bundle|certificates)\.pem$)
      .+\.(key|pem|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|ovpn|tfvars|tfstate(\.backup)?)
    | [._](netrc|npmrc|pypirc|pgpass|htpasswd|git-credentials|dockercfg|s3cfg|boto|my\.cnf)
    | kubeconfig
    | (.*[._-])?(secrets?|credentials?|creds|passwords?|(api|access|private)[_-]?keys?
        |(access|auth|refresh)[_-]?tokens?|client_secret_.*\.json|service[_-]?account([_-]?key)?)
      (\.(json|ya?ml|toml|ini|cfg|conf|properties|xml|txt|csv))?(\.(bak|old|orig)|~)?
    | \.?token(\.(json|txt|pickle))?""",
    re.IGNORECASE | re.VERBOSE,
)
_SECRET_FOLDERS = {".ssh", ".aws", ".gnupg", ".kube", ".azure"}
_SETTINGS_FILE = re.compile(r"|\.(json|ya?ml|toml|ini|cfg|conf(ig)?|properties|sh)", re.IGNORECASE)
_DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")  # a task may well be about a password
_DATABASE_SUFFIXES = (".sqlite", ".sqlite3", ".db", "-wal", "-shm")
# A header alone is not a key: code that reads keys holds it too.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:(?:\r?\n|\\r|\\n){1,4} {0,40}[\w+/]{3}| ?[\w+/]{40})"
)
_PROVIDER_KEY = re.compile(PROVIDER_KEY, re.ASCII)
_URL_PASSWORD_IN_FILE = re.compile(URL_PASSWORD, re.ASCII)
# Each pattern is keyed by a lower-case word that it requires, which is far quicker to search for.
_TOKENS = {
    "bearer": re.compile(BEARER_TOKEN, re.ASCII),
    ".eyj": re.compile(f"({WEB_TOKEN})", re.ASCII),
    "basic ": re.compile(r"Basic ([A-Za-z\d+/]{16,200})"),
}
# Matches lower-case text. The value is in a lookahead, because it may hold another assignment.
_ASSIGNMENT = re.compile(
    r"""(?P<word>key|token|secret|pass(?:word|wd|phrase)?|pwd|auth(?:orization)?|credentials?)
    (?:_?\d|_(?:base|prod|production|staging|dev|live|value))?
    (?=\\?["']?\]?
       (?:(?P<sign>(?::[ ]?\w{1,10})?[ \t]{0,40}(?::=|=>?)|[ \t]{0,40}:(?!:)|>
                  |,?\s{1,80}["']?value["']?[ ]?[:=])
          |,|[ ]={2,3}|[ ])
       [ \t]{0,40}
       (?:[bru@]?\\?(?P<quote>["'`])(?P<quoted>(?:(?!(?P=quote))[^\s\\]){8,200}+)(?![ ])
          |(?P<bare>[^\s"'`,;<\\]{8,200})))""",
    re.VERBOSE | re.ASCII,
)
_NAME_END = re.compile(r"[\w.-]*", re.ASCII)
_NAME_BREAK = re.compile(r"[.-]|(?<=[a-z\d])(?=[A-Z])")
_PASSWORD_NAME = re.compile(
    r"""(password|passwd|passphrase|pwd|secret|(db|mysql|pg|redis|smtp|mail|admin|root|user)_?pass
        |(api|access|secret|private|account)_?key|(api|access|auth|refresh)_?token)$""",
    re.VERBOSE,
)
_KEY_NAME = re.compile(r"(^|_)(key|token|pass|auth|authorization|credentials?)$")
_NO_CREDENTIAL = re.compile(
    r"""(^|_)(public|pub|publishable|site|host|gpg|idempotency|answer|hash|dedupe?|page|next
        |continuation|sync|[be]os|pad|unk|sep|cls|mask)_(key|token)$""",
    re.VERBOSE,
)
# Under any other name that ends in `key`, hexadecimal digits are a digest or a record's id.
_SERVICE = re.compile(
    r"""(^|_)(openai|azure|anthropic|aws|google|gemini|mistral|cohere|serper|serpapi|bing|search
        |speech|weather|maps|mailgun|datadog|algolia|subscription|licen[cs]e|app|application|client
        |consumer|master|admin|auth|service|signing|encryption|jwt|hmac|webhook)_""",
    re.VERBOSE,
)
_HEXADECIMAL = re.compile(r"([a-z]{1,12}[_:])?[\da-f-]+", re.IGNORECASE)
_KEY_CHARACTERS = re.compile(r"[\w+/=.:~-]+", re.ASCII)
_PLACEHOLDER = re.compile(r"example|your|dummy|change_?me|x{6}|\*{4}|\.{3}", re.IGNORECASE)
_SAMPLE = re.compile(  # values that tests and docs make up
    r"test|fake|mock|sample|placeholder|s[e3]cr[e3]t|p[a4@]ssw[o0]rd|token|abcde|abc123|12345",
    re.IGNORECASE,
)
# A variable, a template, a regular expression, a path, an address, a version or a digest.
_REFERENCE = re.compile(
    r"""\$\{ | ^\$\( | \$\(\w+\) | \{\{ | %\(\w+\)[sdr] | \{[\w.]*[}\[(]
    | ^(\$(env:)?([A-Z\d_]+|[a-z\d_]+)|%\w+%|<.*>)$
    | \w-\w\] | \(\? | ^(~|\.{1,2}|/[a-z]+)/ | :// | ^arn: | ^[\^~>=v]{0,2}\d+\.\d+\.
    | ^(sha\d+|md5)[:=-]""",
    re.VERBOSE,
)
_EXPRESSION = re.compile(r"[(\[{]|^(\w{1,15}\.)+\w{1,15}\W*$")
_IDENTIFIER = re.compile(r"(?:[A-Z]?[a-z]{2,}+|_)++")
_CHARACTER_CLASS_CHANGE = re.compile(
    r"[a-z](?=[A-Z])|[A-Za-z](?=\d)|\d(?=[A-Za-z])|[!@#$%^&*?](?=\w)"
)


def is_secret_file(path: Path) -> bool:
    """Return whether a file holds credentials, judging by its name, link target and content.

    The content counts if it has a private key or a provider's key. Except in rows of data, it also
    counts if it has a literal password or token that is not plain words.
    """
    if os.path.exists(path / "__init__.py"):  # a package, whatever its name
        return False
    real = Path(os.path.realpath(path))
    if any(
        _SECRET_FILE.fullmatch(each.name) or _is_in_secret_folder(each) for each in (path, real)
    ):
        return True
    text = _read_start(real)
    if _PRIVATE_KEY.search(text) or any(map(_is_real_provider_key, _PROVIDER_KEY.findall(text))):
        return True
    if path.suffix.lower() in _DATA_SUFFIXES:
        return False
    is_settings = bool(_SETTINGS_FILE.fullmatch(path.suffix))
    return any(
        value.isascii()  # other text is a label in a translation file
        and not (_PLACEHOLDER.search(value) or _REFERENCE.search(value))
        and (is_settings or not _SAMPLE.search(value))
        for value in _find_credentials(text, is_settings)
    )


def _find_credentials(text: str, is_settings: bool) -> Iterator[str]:
    """Yield the values that look like a credential and appear where one would."""
    lower = text.lower()
    yield from filter(_is_password, _URL_PASSWORD_IN_FILE.findall(text))
    for word, pattern in _TOKENS.items():
        yield from filter(_is_key, pattern.findall(text) if word in lower else ())
    values: defaultdict[str, set[str]] = defaultdict(set)
    keys: dict[str, str] = {}
    for found in _ASSIGNMENT.finditer(lower):
        value = text[slice(*found.span("quoted" if found["quote"] else "bare"))]
        written = _read_name_before(text, found.end("word"))
        name = _NAME_BREAK.sub("_", written).lower()
        if found["bare"] and _EXPRESSION.search(value) and not (is_settings and _is_key(value)):
            continue
        # In code, a value with no quotes is usually a variable.
        is_literal = found["sign"] and (
            is_settings or found["quote"] or (written.isupper() and found["sign"] in ("=", ">"))
        )
        if _PASSWORD_NAME.search(name):
            if _is_password(value) if is_literal else _is_key(value):
                yield value
        elif _KEY_NAME.search(name) and not (_NO_CREDENTIAL.search(name) or is_setting_name(name)):
            values[name].add(value)
            if is_literal and is_settings and found["word"] in ("token", "pass"):
                is_credential = _is_password(value)
            else:
                is_digest = found["word"] == "key" and _HEXADECIMAL.fullmatch(value)
                is_credential = _is_key(value) and bool(_KEY_CHARACTERS.fullmatch(value))
                is_credential &= not is_digest or bool(_SERVICE.search(name))
            if is_credential:
                keys[value] = name
    yield from (key for key, name in keys.items() if len(values[name]) <= MAX_KEYS_PER_NAME)


def _read_name_before(text: str, end: int) -> str:
    backwards = _NAME_END.match(text[max(0, end - 60) : end][::-1])
    return backwards[0][::-1] if backwards else ""


def _is_real_provider_key(key: str) -> bool:
    """Tell a key from a name that only starts like one, such as `hf_wav2vec2_base_model_id`."""
    is_name = key.startswith(("hf_", "sk_", "rk_", "rk-")) and not _is_generated(key)
    return looks_random(key) and not is_name and not _PLACEHOLDER.search(key)


def _is_password(value: str) -> bool:
    return len(value) >= MIN_PASSWORD_CHARS and (looks_random(value) or _is_key(value))


def _is_key(value: str) -> bool:
    return len(value) >= MIN_GENERATED_CHARS and _is_generated(value)


def _is_generated(value: str) -> bool:
    """Detect random text, which changes character class about every second character.

    An identifier does so far less often.
    """
    changes = len(_CHARACTER_CLASS_CHANGE.findall(value))
    return changes >= min(len(value) / 5, 12) and not _IDENTIFIER.fullmatch(value)


def _is_in_secret_folder(path: Path) -> bool:
    if path.parent.name.lower() in ("secrets", "credentials"):  # a package may have this name
        return bool(_SETTINGS_FILE.fullmatch(path.suffix.replace(".txt", "")))
    named = path.parent.name in (".secrets", ".env", ".envs", ".docker")
    return named or not _SECRET_FOLDERS.isdisjoint(path.parts)


def _read_start(path: Path) -> str:
    """Read the start of a file so that its ASCII is searchable, whether it is UTF-8 or UTF-16."""
    # Closing a database would drop the locks that SQLite holds on it in this process.
    if (
        not os.path.isfile(path)
        or path.name.endswith(_DATABASE_SUFFIXES)
        or os.path.exists(f"{path}-wal")
    ):
        return ""
    try:
        with path.open("rb") as stream:
            return stream.read(SCANNED_BYTES).replace(b"\0", b"").decode("latin-1")
    except OSError:  # the caller reports the error when it reads the file
        return ""
