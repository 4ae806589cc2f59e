"""Rows from the Hugging Face dataset viewer's `/rows` API."""

from __future__ import annotations

import json
import os
import time
import urllib.request
from email.message import Message
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode

from evograft.core.errors import InputError
from evograft.core.secrets import redact_error, remember_secret
from evograft.core.text import one_line
from evograft.dataloader.limits import MAX_BYTES, MAX_ROWS, Row, check_cells, check_limit

DEFAULT_URL = "https://datasets-server.huggingface.co"
PAGE = 100  # the most that the server allows
ATTEMPTS = 6
TIMEOUT = 60.0
LONGEST_WAIT = 60.0
_SIGN_IN = "If it is private or gated, set HF_TOKEN to a token that has access."
_CHECK_NAMES = "Check the names of the data set, its config (config=) and the split."
_FIXES = {401: _SIGN_IN, 403: _SIGN_IN, 404: f"{_CHECK_NAMES} {_SIGN_IN}", 422: _CHECK_NAMES}
_DOWNLOAD = "Download the data set, and read it with read_rows."


class _PageTooBig(InputError):
    """A smaller page may come whole."""


def hf_rows(
    dataset: str,
    split: str,
    *,
    config: str | None = None,
    limit: int | None = None,
    base_url: str | None = None,
) -> list[Row]:
    """The first `limit` rows of a split, or all of them. Class labels come as their names.

    `base_url`, or else HF_DATASETS_SERVER, replaces the server's address.
    """
    if limit is not None and (type(limit) is not int or not 1 <= limit <= MAX_ROWS):
        raise InputError(f"limit must be a whole number from 1 to {MAX_ROWS:,}, not {limit!r}.")
    server = base_url or os.environ.get("HF_DATASETS_SERVER") or DEFAULT_URL
    if not server.startswith(("http://", "https://")):
        raise InputError("base_url or HF_DATASETS_SERVER must start with http:// or https://.")
    config = config or "default"
    query = urlencode({"dataset": dataset, "config": config, "split": split})
    try:
        return _all_rows(f"{server.rstrip('/')}/rows?{query}", limit)
    except InputError as error:
        cause = str(error)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        cause = "The reply is not a page of rows. Check base_url or HF_DATASETS_SERVER."
    raise InputError(f"Cannot read {dataset} (config {config!r}, split {split!r}). {cause}")


def _all_rows(url: str, limit: int | None) -> list[Row]:
    rows: list[Row] = []
    length, wanted = PAGE, limit or MAX_ROWS
    while len(rows) < wanted:
        length = min(length, wanted - len(rows))
        try:
            page = _fetch(f"{url}&offset={len(rows)}&length={length}")
            fresh = _page_rows(page, len(rows))
        except _PageTooBig:
            if length == 1:
                raise
            length //= 2
            continue
        total = page["num_rows_total"]
        if page.get("partial") and (limit is None or limit > total):
            raise InputError(
                f"The server has only its first {total:,} rows. Pass limit={total} or less."
            )
        wanted = min(limit or total, total)
        check_limit(wanted, MAX_ROWS, "rows", "Pass limit=.")
        if not total:
            raise InputError("It holds no rows of data. Choose another split.")
        if not fresh:
            raise InputError(f"The server stopped at row {len(rows):,} of {total:,}. Try again.")
        rows += fresh
    return rows[:wanted]


def _page_rows(page: Any, offset: int) -> list[Row]:
    labels = {
        feature["name"]: dict(enumerate(feature["type"]["names"]))
        for feature in page.get("features", ())
        if isinstance(feature.get("type"), dict) and feature["type"].get("_type") == "ClassLabel"
    }
    rows = []
    for number, item in enumerate(page["rows"], offset + 1):
        if cut := item.get("truncated_cells"):
            raise _PageTooBig(f"The server cut short {cut[0]!r} in row {number}. {_DOWNLOAD}")
        row = item["row"]
        check_cells(row.items(), f"Row {number}")
        # An unlabelled row has the class -1, which becomes None.
        rows.append(row | {name: names.get(row[name]) for name, names in labels.items()})
    return rows


def _request(url: str) -> urllib.request.Request:
    request = urllib.request.Request(url, headers={"User-Agent": "evograft"})
    if token := os.environ.get("HF_TOKEN", "").strip():
        remember_secret(token)
        if not (token.isascii() and token.isprintable()):
            raise InputError("HF_TOKEN holds a character that no token has. Copy it again.")
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    return request


def _fetch(url: str) -> Any:
    for attempt in range(1, ATTEMPTS + 1):
        wait = None
        try:
            with urllib.request.urlopen(_request(url), timeout=TIMEOUT) as response:
                body = response.read(MAX_BYTES + 1)
                if len(body) > MAX_BYTES:
                    raise _PageTooBig(f"A row is larger than {MAX_BYTES:,} bytes. {_DOWNLOAD}")
                response.read()  # raises if the connection broke before the end
            return json.loads(body)
        except HTTPError as error:
            cause, wait = _passing_cause(error), _retry_after(error.headers)
        except (OSError, HTTPException) as error:
            cause = f"The server did not answer ({one_line(redact_error(str(error)), 200)})."
        if attempt < ATTEMPTS:
            time.sleep(min(2.0 ** (attempt - 1) if wait is None else wait, LONGEST_WAIT))
    raise InputError(f"{cause} That was attempt {ATTEMPTS}. Check the connection, or try later.")


def _passing_cause(error: HTTPError) -> str:
    """Describes a failure that another attempt may cure, and raises any other."""
    code = error.headers.get("X-Error-Code", "")
    try:
        with error:
            said = str(json.loads(error.read(100_000))["error"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError):
        said = ""
    detail = one_line(redact_error(f"{code} {said}"), 300)
    cause = f"The server answered {error.code}" + (f": {detail!r}." if detail else ".")
    if code == "TooBigContentError":
        raise _PageTooBig(f"{cause} {_DOWNLOAD}")
    if error.code in (408, 429) or (error.code >= 500 and error.code != 501):
        return cause
    raise InputError(f"{cause} {_FIXES.get(error.code, _DOWNLOAD)}")


def _retry_after(headers: Message) -> float | None:
    value = headers.get("Retry-After", "").strip()
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    date = parsedate_tz(value)
    return max(0.0, mktime_tz(date) - time.time()) if date else None
