"""Finds the personal data and secrets in a row, so that a result never quotes them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from evograft.core.secrets import BEARER_TOKEN, PROVIDER_KEY, URL_PASSWORD, WEB_TOKEN, known_secrets
from evograft.core.task import Task

_SEPARATORS = re.compile(r"[\s().\-+/]")
_START, _END = r"(?<![\w+/-])(?<!\d[.,])", r"(?![\w/]|[.,-]\d)"  # the boundaries of a number
_FILLER = r"(?:[\s_:=#.\"'-]|number|num|no|is|me|us|at|on|back){1,12}"
# An invoice or parcel number may have any format, and one in ten passes the Luhn check.
_REFERENCE = re.compile(
    r"(?i)\b(?:invoice|inv|order|tracking|ticket|serial|part|sku|po|ref|reference|isbn|ean)"
    r"(?:[\s_:#.\"']|number|no|id|is){1,6}$"
)
_DATE = re.compile(r"(?:\d{4}[-./]\d\d?[-./]\d\d?|\d\d?[-./]\d\d?[-./]\d{4})(?!\d)")
_OPERATOR_BEFORE, _OPERATOR_AFTER = re.compile(r"[\d)] ?[*/+-]? ?$"), re.compile(r" ?[=*+]")
_CARD_ISSUERS = re.compile(
    r"(?:[45]\d|2[2-7]|35|6\d)\d{14}|(?:4\d|35|6\d)\d{17}|3[47]\d{13}|3[068]\d{12}"
)
_IBAN_COUNTRIES = (
    "AD|AE|AL|AT|AZ|BA|BE|BG|BH|BR|BY|CH|CR|CY|CZ|DE|DK|DO|EE|EG|ES|FI|FO|FR|GB|GE|GI|GL|GR|GT|HR|"
    "HU|IE|IL|IQ|IS|IT|JO|KW|KZ|LB|LC|LI|LT|LU|LV|LY|MC|MD|ME|MK|MR|MT|MU|NL|NO|OM|PK|PL|PS|PT|QA|"
    "RO|RS|RU|SA|SC|SD|SE|SI|SK|SM|ST|SV|TL|TN|TR|UA|VA|VG|XK"
)
_PHONE_DIGITS = 9  # the last nine digits are the same with and without a country code

_Validator = Callable[[re.Match[str]], str | None]
"""Returns the private value in a match, or None if the match is a false positive."""


def find_private_values(task: Task) -> dict[str, str]:
    """Map each private value in a task's input, gold or columns to its kind, such as "an IBAN".

    The values are normalised. A task that has none may be quoted in a result.
    """
    return {
        value: kind for text in _list_texts(task) for value, kind in scan_for_private_values(text)
    }


def scan_for_private_values(text: str) -> Iterator[tuple[str, str]]:
    """Yield each private value in a text, normalised, with its kind."""
    yield from (
        (normalise_private_value(secret), "a secret")
        for secret in known_secrets()
        if secret in text
    )
    for kind, pattern, check in _RULES:
        for found in pattern.finditer(text):
            if value := check(found):
                yield normalise_private_value(value), kind


def normalise_private_value(text: str) -> str:
    """Drop case and separators, so that a value is recognised however it is written."""
    return _SEPARATORS.sub("", text).casefold()


def _list_texts(task: Task) -> Iterator[str]:
    """Yield each value after its column's name, as only a name like `phone` marks bare digits."""
    yield task.prompt
    pending: list[tuple[Any, Any]] = [("", task.gold), *task.fields.items()]
    while pending:
        name, value = pending.pop()
        if isinstance(value, Mapping):
            pending += value.items()
        elif isinstance(value, list | tuple):
            pending += ((name, item) for item in value)
        elif value is not None and str(value) != task.prompt:
            yield f"{name}: {value}"


def _text_before(found: re.Match[str]) -> str:
    return found.string[max(0, found.start() - 40) : found.start()]


def _keep_digits(text: str) -> str:
    return re.sub(r"\D", "", text)


def _accept(found: re.Match[str]) -> str:
    return found[found.lastindex or 0]


def _accept_unless_reference(found: re.Match[str]) -> str | None:
    is_sum = _OPERATOR_AFTER.match(found.string, found.end())
    return None if is_sum or _REFERENCE.search(_text_before(found)) else found[0]


def _validate_card(found: re.Match[str]) -> str | None:
    """Apply the Luhn check. The pattern is a lookahead, so a preceding number hides no card."""
    digits = _keep_digits(found[1])
    for number in (digits, digits[:16]):  # a security code may follow the number
        luhn = sum(sum(divmod(int(d) * (1 + i % 2), 10)) for i, d in enumerate(number[::-1]))
        if luhn % 10 == 0 and _CARD_ISSUERS.fullmatch(number):
            return None if _REFERENCE.search(_text_before(found)) else number
        if found[1].isdigit():
            break
    return None


def _validate_iban(found: re.Match[str]) -> str | None:
    """Apply the mod-97 check at each space, because the match may include the following words."""
    number = ""
    for group in found[1].split():
        number += group
        moved = "".join(str(int(character, 36)) for character in number[4:] + number[:4])
        if len(number) >= 15 and len(_keep_digits(number)) >= 10 and int(moved) % 97 == 1:
            return number
    return None


def _validate_phone(found: re.Match[str], min_digits: int = 10) -> str | None:
    text = _accept(found)
    digits = _keep_digits(text)
    is_amount = re.fullmatch(r"\+?\d+\.\d+", text)
    is_phone = len(digits) >= min_digits and not is_amount and not _DATE.match(text)
    return digits[-_PHONE_DIGITS:] if is_phone else None


def _validate_unlabelled_phone(found: re.Match[str]) -> str | None:
    is_term = _OPERATOR_BEFORE.search(_text_before(found)) and re.fullmatch(r"[\d +]+", found[0])
    if is_term and not re.match(r"\+\d{1,3} ", found[0]):
        return None
    return _accept_unless_reference(found) and _validate_phone(found)


def _validate_national_id(found: re.Match[str]) -> str | None:
    return found[1] if len(_keep_digits(found[1])) >= 6 and not _DATE.match(found[1]) else None


def _validate_provider_key(found: re.Match[str]) -> str | None:
    return found[0] if _keep_digits(found[0]) or found[0].isupper() else None


def _validate_password(found: re.Match[str]) -> str | None:
    """Require a letter and a digit or symbol, so that "my password is wrong" is not a match."""
    value = found[1].rstrip(".!?)")
    return value if re.search(r"[\d!@#$%^&*]", value) and re.search("[A-Za-z]", value) else None


_PATTERNS: tuple[tuple[str, str, _Validator], ...] = (
    (
        "an e-mail address",
        r"(?<![\w.+-])[\w.+-]{1,64}@(?!\dx\.)(?:[\w-]{1,63}\.){1,8}[A-Za-z]{2,24}",
        _accept,
    ),
    (
        "a card number",
        r"(?<![A-Za-z\d])(?<!\d\.)(?=(\d{14,19}|\d{4}[ -]\d{6}[ -]\d{4,5}"
        r"|[2-6]\d{3}(?:[ -]\d{4}){3}(?:[ -]\d{3})?)(?![A-Za-z\d]))",
        _validate_card,
    ),
    ("an IBAN", rf"(?ai)\b(?=((?:{_IBAN_COUNTRIES})\d\d(?: ?[A-Z\d]){{11,30}}))", _validate_iban),
    (
        "a phone number",
        rf"{_START}(?:\+[1-9](?:[ .()-]{{0,2}}\d){{9,14}}"
        r"|(?:1[ .-]?)?(?:\([2-9]\d\d\) ?|[2-9]\d\d[ .-])[2-9]\d\d[ .-]\d{4}"
        r"|\(?0[1-9]\d{0,3}\)?[ -]\d{3,4}[ -]?\d{3,4}|0[1-9](?:[ .]\d\d){4})" + _END,
        _validate_unlabelled_phone,
    ),
    (
        "a phone number",
        r"(?i)(?<![a-z])(?:(?:tele|cell)?phone|tel|mobile|cell|fax|whatsapp|call|text me|reach me)"
        rf"{_FILLER}(\+?\(?\d(?:[ .()-]{{0,2}}\d){{6,14}})(?!\d)",
        lambda found: _validate_phone(found, min_digits=7),
    ),
    (
        "a national id",  # the formats of the US, Brazil, the UK and China
        rf"{_START}(?:(?!000|666)\d{{3}}-\d\d-\d{{4}}|\d{{3}}\.\d{{3}}\.\d{{3}}-\d\d"
        r"|[A-Z]{2} \d\d \d\d \d\d [A-D]|\d{6}(?:19|20)\d\d[01]\d[0-3]\d{4}[\dX])" + _END,
        _accept_unless_reference,
    ),
    (
        "a national id",
        r"(?i)(?<![a-z])(?:ssn|social[ _]security|passport|national[ _](?:id|insurance)|nino"
        rf"|aadhaar|cpf|dni|driv(?:er'?s?|ing)[ _]licen[cs]e){_FILLER}"
        r"([a-z]{0,3}\d(?:[ .-]?\d|[a-z]){5,19})",
        _validate_national_id,
    ),
    ("a secret", PROVIDER_KEY, _validate_provider_key),
    ("a secret", WEB_TOKEN, _accept),
    ("a secret", r"PRIVATE KEY-----(?:\s|\\n){0,4}([\w+/]{16,64})", _accept),
    ("a secret", URL_PASSWORD, _accept),
    ("a secret", BEARER_TOKEN, _validate_password),
    (
        "a secret",
        r"(?i)(?<![a-z])(?:password|passwd|pwd|passcode|secret|(?:api|access|secret)[ _-]?key"
        r"|(?:access|auth|api)[ _-]?token)[\"']?(?: ?[:=] ?| is:? )"
        r"[\"']?([^\s\"',;]{6,200})",
        _validate_password,
    ),
)
# With `re.ASCII`, a number that directly follows Chinese or Japanese text still starts a word.
_RULES = [
    (kind, re.compile(pattern, 0 if "e-mail" in kind else re.ASCII), check)
    for kind, pattern, check in _PATTERNS
]
