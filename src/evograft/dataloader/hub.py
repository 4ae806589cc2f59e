"""Fetches rows from the Hugging Face dataset viewer's `/rows` API."""

from __future__ import annotations

import json
import os
import time
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode

from evograft.core.errors import InputError, ProviderError
from evograft.core.retries import TRANSIENT_STATUSES, Retries, read_retry_after
from evograft.core.secrets import quote_error, remember_secret
from evograft.dataloader.limits import MAX_BYTES, MAX_ROWS, Row, check_cells, check_limit

DEFAULT_URL = "https://datasets-server.huggingface.co"
MAX_PAGE_ROWS = 100  # the most that the server allows
TIMEOUT = 60.0
RETRIES = Retries()
_SIGN_IN = "If it is private or gated, set HF_TOKEN to a token that has access."
_CHECK_NAMES = "Check the names of the data set, its config (config=) and the split."
_FIXES = {401: _SIGN_IN, 403: _SIGN_IN, 404: f"{_CHECK_NAMES} {_SIGN_IN}", 422: _CHECK_NAMES}
_DOWNLOAD = "Download the data set, and read it with read_rows."


class _PageTooBig(InputError):
    """The server refused or truncated a page, so a smaller one should be requested."""


def hf_rows(
    dataset: str,
    split: str,
    *,
    config: str | None = None,
    limit: int | None = None,
    base_url: str | None = None,
) -> list[Row]:
    """Fetch the rows of a Hugging Face data set, as in `hf_rows("org/name", "test", limit=200)`.

    Class labels are returned as their names.

    Args:
        dataset: The name of the data set.
        split: The name of the split.
        config: The name of the config, if it is not `default`.
        limit: How many rows to fetch from the start. By default, all.
        base_url: Another server's address. HF_DATASETS_SERVER sets it too.
    """
    if limit is not None and (type(limit) is not int or not 1 <= limit <= MAX_ROWS):
        raise InputError(f"limit must be a whole number from 1 to {MAX_ROWS:,}, not {limit!r}.")
    server = base_url or os.environ.get("HF_DATASETS_SERVER") or DEFAULT_URL
    if not server.startswith(("http://", "https://")):
        raise InputError("base_url or HF_DATASETS_SERVER must start with http:// or https://.")
    config = config or "default"
    query = urlencode({"dataset": dataset, "config": config, "split": split})
    try:
        return _fetch_rows(f"{server.rstrip('/')}/rows?{query}", limit)
    except InputError as error:
        cause = str(error)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        cause = "The reply is not a page of rows. Check base_url or HF_DATASETS_SERVER."
    raise InputError(f"Cannot read {dataset} (config {config!r}, split {split!r}). {cause}")


def _fetch_rows(url: str, limit: int | None) -> list[Row]:
    rows: list[Row] = []
    length, wanted = MAX_PAGE_ROWS, limit or MAX_ROWS
    while len(rows) < wanted:
        length = min(length, wanted - len(rows))
        try:
            page = _fetch_json(f"{url}&offset={len(rows)}&length={length}")
            new_rows = _parse_page(page, len(rows))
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
        if not new_rows:
            raise InputError(f"The server stopped at row {len(rows):,} of {total:,}. Try again.")
        rows += new_rows
    return rows[:wanted]


def _parse_page(page: Any, offset: int) -> list[Row]:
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


def _build_request(url: str) -> urllib.request.Request:
    request = urllib.request.Request(url, headers={"User-Agent": "evograft"})
    if token := os.environ.get("HF_TOKEN", "").strip():
        remember_secret(token)
        if not (token.isascii() and token.isprintable()):
            raise InputError("HF_TOKEN holds a character that no token has. Copy it again.")
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    return request


def _fetch_json(url: str) -> Any:
    for attempt in range(1, RETRIES.attempts + 1):
        try:
            with urllib.request.urlopen(_build_request(url), timeout=TIMEOUT) as response:
                body = response.read(MAX_BYTES + 1)
                if len(body) > MAX_BYTES:
                    raise _PageTooBig(f"A row is larger than {MAX_BYTES:,} bytes. {_DOWNLOAD}")
                response.read()  # raises if the connection broke before the end
            return json.loads(body)
        except HTTPError as error:
            failure = _read_transient_failure(error)
        except (OSError, HTTPException) as error:
            detail = quote_error(error, 200)
            failure = ProviderError(f"The server did not answer ({detail}).")
        if attempt < RETRIES.attempts:
            time.sleep(RETRIES.wait_after(attempt, failure))
    raise InputError(f"{failure} That was attempt {attempt}. Check the connection, or try later.")


def _read_transient_failure(error: HTTPError) -> ProviderError:
    """Return the failure if a retry may succeed, and otherwise raise `InputError`."""
    code = error.headers.get("X-Error-Code", "")
    try:
        with error:
            message = str(json.loads(error.read(100_000))["error"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError):
        message = ""
    detail = quote_error(f"{code} {message}", 300)
    cause = f"The server answered {error.code}" + (f": {detail!r}." if detail else ".")
    if code == "TooBigContentError":
        raise _PageTooBig(f"{cause} {_DOWNLOAD}")
    if error.code in TRANSIENT_STATUSES:
        wait = read_retry_after(error.headers)
        return ProviderError(cause, rate_limited=error.code == 429, retry_after=wait)
    raise InputError(f"{cause} {_FIXES.get(error.code, _DOWNLOAD)}")
