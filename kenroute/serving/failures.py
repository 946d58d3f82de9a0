"""Errors as HTTP statuses, OpenAI error bodies and retry headers."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from kenroute.errors import (
    BudgetError,
    Cancelled,
    DeadlineError,
    InputError,
    KenrouteError,
    PolicyError,
    RemoteError,
    TooLong,
    Unsupported,
)
from kenroute.messages.bodies import TooManyValues
from kenroute.models.remote.failures import Filtered, RateLimited, RequestRefused, TimedOut

_LONGEST_RETRY = 120  # seconds; a client told to retry after longer would come back too early
# The first match counts. A provider's 401 is a 502 here, since the caller's own key is not at fault.
_KINDS: tuple[tuple[Any, int, str], ...] = (
    (TooLong, 400, "context_length_exceeded"),
    (Unsupported, 400, "unsupported_request"),
    (PolicyError, 500, "policy_error"),
    (TooManyValues, 413, "request_too_large"),
    (InputError, 400, "invalid_request"),
    (BudgetError, 429, "insufficient_quota"),
    (DeadlineError | TimedOut, 504, "timeout"),
    (RateLimited, 429, "tier_rate_limited"),
    (Filtered, 400, "content_filter"),
    (RequestRefused, 400, "tier_refused_request"),
    (Cancelled, 503, "shutting_down"),  # a caller who left is not there to read it
    (RemoteError, 502, "tier_failed"),
    (KenrouteError, 500, "internal_error"),
)
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_log = logging.getLogger(__name__)


@dataclass
class HttpError(Exception):
    status: int
    code: str
    message: str
    retryable: bool = False
    retry_after: float | None = None
    field: str | None = None

    @classmethod
    def of(cls, error: Exception, request_id: str) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if not isinstance(error, KenrouteError):
            _log.error("request %s failed", request_id, exc_info=error)
            return cls(500, "internal_error", f"the server failed on request {request_id}; its log has the cause")
        status, code = next((status, code) for kind, status, code in _KINDS if isinstance(error, kind))
        if isinstance(error, Cancelled):
            return cls(status, code, "the server stopped before the answer was whole; try again", retryable=True)
        if error.retryable and status in (500, 502):
            status = 503
        return cls(status, code, str(error), error.retryable, error.retry_after, getattr(error, "field", None))

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        error = {
            "message": self.message,
            "type": self.code if self.code == "insufficient_quota" else kind,
            "param": self.field,
            "code": self.code,
            "retryable": self.retryable,  # an error inside a stream has no headers
        }
        return {"error": error}

    def headers(self) -> dict[str, str]:
        should_retry = self.retryable and (self.retry_after or 0) <= _LONGEST_RETRY
        headers = {"x-should-retry": str(should_retry).lower()}
        if self.retryable and self.retry_after:
            headers["retry-after"] = str(math.ceil(self.retry_after))
        if self.status == 401:
            headers["www-authenticate"] = "Bearer"
        return headers
