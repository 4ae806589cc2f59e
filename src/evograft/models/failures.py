"""Reads a provider's error: can another attempt succeed, and when?"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from evograft.core.errors import ProviderError
from evograft.core.secrets import redact_error
from evograft.core.text import one_line

# Never the word "quota" alone: Gemini uses it for limits that pass within a minute.
_NO_CREDIT_CODES = re.compile(r"insufficient_quota|enforced_spend_limit_reached")
_NO_CREDIT_WORDS = re.compile(r"credit balance is too low|specified (\w+ )?API usage limits", re.I)
_BAD_KEY = re.compile(r"API_KEY_INVALID|invalid_api_key|API key (not valid|expired)", re.I)
_NO_MODEL = re.compile(r"model_not_found|model not exist|not a valid model|invalid model", re.I)
_RETRY_DELAY = re.compile(r"retryDelay\W+([\d.]+)s")
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
}


@dataclass(frozen=True)
class Failure:
    """`detail` is the error object in the body, and `headers` have lower-case names."""

    status: int
    detail: Mapping[str, Any]
    headers: Mapping[str, str]
    inside_200: bool = False

    @classmethod
    def read(cls, status: int, body: Any, headers: Mapping[str, str]) -> Failure:
        if isinstance(body, list) and body:
            body = body[0]
        if isinstance(body, dict):
            body = body.get("error") or body
        detail = body if isinstance(body, dict) else {"message": body or ""}
        if status != 200:
            return cls(status, detail, headers)
        code = str(detail.get("code"))
        named = _STATUS_OF_TYPE.get(code) or _STATUS_OF_TYPE.get(str(detail.get("type")), 502)
        return cls(int(code) if re.fullmatch(r"[45]\d\d", code) else named, detail, headers, True)

    @property
    def message(self) -> str:
        return str(self.detail.get("message", self.detail))

    def names(self, parameter: str) -> bool:
        named = self.detail.get("param") == parameter or parameter in self.message
        return self.status in (400, 422) and named

    def error(self, model: str, key_variable: str) -> ProviderError:
        said = f"{model} answered {self.status}: {one_line(redact_error(self.message), 500)}"
        if remedy := self._remedy(key_variable):
            return ProviderError(f"{said.rstrip('. ')}. {remedy}", "fatal")
        passing = self.status in (402, 408, 409, 429) or self.status >= 500
        if not {"true": True, "false": False}.get(self.headers.get("x-should-retry", ""), passing):
            return ProviderError(said, "request")
        limited = self.status in (402, 429)
        return ProviderError(
            said,
            maybe_billed=not limited and (self.inside_200 or self.status in (504, 524)),
            rate_limited=limited,
            retry_after=self._retry_after(),
        )

    def _remedy(self, key_variable: str) -> str | None:
        """What the user must do, if no request can succeed until they have."""
        # Wording is trusted only where the status leaves the cause open.
        wording = str(self.detail) if self.status == 400 else ""
        unpaid = self.status == 402 and "retry-after" not in self.headers
        if unpaid or _NO_CREDIT_CODES.search(str(self.detail)) or _NO_CREDIT_WORDS.search(wording):
            return "The account's quota or credit is used up: add credit, or raise its limit."
        if self.status == 401 or _BAD_KEY.search(wording):
            return f"The key was refused: check {key_variable}."
        if self.status == 403:
            return f"Access was refused: check that {key_variable} may use this model."
        if self.status in (404, 405) or _NO_MODEL.search(wording):
            return "Check the model's name and the base URL."
        return None

    def _retry_after(self) -> float | None:
        header = self.headers.get("retry-after", "")
        in_body = _RETRY_DELAY.search(str(self.detail))
        readings: tuple[Callable[[], float], ...] = (
            lambda: float(self.headers.get("retry-after-ms", "")) / 1000,
            lambda: float(header),
            lambda: parsedate_to_datetime(header).timestamp() - time.time(),
            lambda: float(in_body[1] if in_body else ""),
        )
        for reading in readings:
            with suppress(ValueError):
                if 0 <= (seconds := reading()) < math.inf:
                    return seconds
        return None
