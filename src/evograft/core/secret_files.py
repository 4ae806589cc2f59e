"""Tells the files that hold credentials from ordinary ones."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from evograft.core.secrets import (
    BEARER_TOKEN,
    PROVIDER_KEY,
    URL_PASSWORD,
    WEB_TOKEN,
    is_random,
    names_a_setting,
)

SCANNED_BYTES = 2**21  # of a file: more than the longest text that a model can be shown
SHORTEST_PASSWORD, SHORTEST_GENERATED = 8, 16
MOST_KEYS = 5  # more values under a name such as `key` or `token` are a column of data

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
_ROWS = (".csv", ".tsv", ".jsonl", ".ndjson")  # a task may well be about a password
_DATABASES = (".sqlite", ".sqlite3", ".db", "-wal", "-shm")
# A header alone is not a key: code that reads keys holds it too.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:(?:\r?\n|\\r|\\n){1,4} {0,40}[\w+/]{3}| ?[\w+/]{40})"
)
_PROVIDER_KEY = re.compile(PROVIDER_KEY, re.ASCII)
_URL_PASSWORD = re.compile(URL_PASSWORD, re.ASCII)
# Each with a word that it needs, in lower case, since a search for that is far quicker.
_TOKENS = {
    "bearer": re.compile(BEARER_TOKEN, re.ASCII),
    ".eyj": re.compile(f"({WEB_TOKEN})", re.ASCII),
    "basic ": re.compile(r"Basic ([A-Za-z\d+/]{16,200})"),
}
# For text in lower case. The value is only looked ahead at, since it may hold another assignment.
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
_SAMPLE = re.compile(  # of the kind that tests and docs make up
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
_WORDS = re.compile(r"(?:[A-Z]?[a-z]{2,}+|_)++")
_CHANGE = re.compile(r"[a-z](?=[A-Z])|[A-Za-z](?=\d)|\d(?=[A-Za-z])|[!@#$%^&*?](?=\w)")


def is_secret_file(path: Path) -> bool:
    """Whether a file holds credentials, by its name, that of the file it links to, or its content.

    The content counts if it has a private key or a provider's key or, unless it is rows of data, a
    password or token that is written out and is not plain words.
    """
    if os.path.exists(path / "__init__.py"):  # a package, whatever its name
        return False
    real = Path(os.path.realpath(path))
    if any(
        _SECRET_FILE.fullmatch(each.name) or _is_in_secret_folder(each) for each in (path, real)
    ):
        return True
    text = _opening_text(real)
    if _PRIVATE_KEY.search(text) or any(map(_is_issued, _PROVIDER_KEY.findall(text))):
        return True
    if path.suffix.lower() in _ROWS:
        return False
    is_settings = bool(_SETTINGS_FILE.fullmatch(path.suffix))
    return any(
        value.isascii()  # or it is a label in a translation
        and not (_PLACEHOLDER.search(value) or _REFERENCE.search(value))
        and (is_settings or not _SAMPLE.search(value))
        for value in _credentials(text, is_settings)
    )


def _credentials(text: str, is_settings: bool) -> Iterator[str]:
    """Yield the values that stand where a credential does and look like one."""
    lower = text.lower()
    yield from filter(_is_password, _URL_PASSWORD.findall(text))
    for word, pattern in _TOKENS.items():
        yield from filter(_is_key, pattern.findall(text) if word in lower else ())
    values: defaultdict[str, set[str]] = defaultdict(set)
    keys: dict[str, str] = {}
    for found in _ASSIGNMENT.finditer(lower):
        value = text[slice(*found.span("quoted" if found["quote"] else "bare"))]
        written = _name_before(text, found.end("word"))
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
        elif _KEY_NAME.search(name) and not (_NO_CREDENTIAL.search(name) or names_a_setting(name)):
            values[name].add(value)
            if is_literal and is_settings and found["word"] in ("token", "pass"):
                is_credential = _is_password(value)
            else:
                is_digest = found["word"] == "key" and _HEXADECIMAL.fullmatch(value)
                is_credential = _is_key(value) and bool(_KEY_CHARACTERS.fullmatch(value))
                is_credential &= not is_digest or bool(_SERVICE.search(name))
            if is_credential:
                keys[value] = name
    yield from (key for key, name in keys.items() if len(values[name]) <= MOST_KEYS)


def _name_before(text: str, end: int) -> str:
    backwards = _NAME_END.match(text[max(0, end - 60) : end][::-1])
    return backwards[0][::-1] if backwards else ""


def _is_issued(key: str) -> bool:
    """A name such as `hf_wav2vec2_base_model_id` only opens like a provider's key."""
    is_name = key.startswith(("hf_", "sk_", "rk_", "rk-")) and not _is_generated(key)
    return is_random(key) and not is_name and not _PLACEHOLDER.search(key)


def _is_password(value: str) -> bool:
    return len(value) >= SHORTEST_PASSWORD and (is_random(value) or _is_key(value))


def _is_key(value: str) -> bool:
    return len(value) >= SHORTEST_GENERATED and _is_generated(value)


def _is_generated(value: str) -> bool:
    """Random text changes its kind of character about every second one, and a name far less."""
    changes = len(_CHANGE.findall(value))
    return changes >= min(len(value) / 5, 12) and not _WORDS.fullmatch(value)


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
