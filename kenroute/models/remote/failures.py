"""Reading a server's failures, and remembering them."""

import json
import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from kenroute.errors import KenrouteError, TierError, TooLong

STRIKES = 3  # requests in a row that fail after all their retries; fewer would trip on a merely flaky tier
_OVERFLOW = re.compile(r"context[ _](length|size|window)|maximum context|prompt is too long", re.I)
_FIXES = {
    400: "check the settings, or the tier's tools, images, omit and max_tokens_field keys",
    403: "check what the key is allowed to use",
    404: "check the tier's name, and its url, which usually ends in /v1",
    429: "lower the tier's concurrency or try later",
}


class StatusError(TierError):
    """A tier answered with an HTTP error. The kind is in the class, so that it survives a rewording of the message."""


class KeyRefused(StatusError):
    pass


class RateLimited(StatusError):
    pass


class RequestRefused(StatusError):
    pass


class Unreachable(TierError):
    pass


class TimedOut(TierError):
    """No whole answer came in time. The model may still have run, and billed."""


def kind_of(status: int) -> type[TierError]:
    kinds = {400: RequestRefused, 401: KeyRefused, 403: KeyRefused, 422: RequestRefused, 429: RateLimited}
    return TimedOut if status in (504, 524) else kinds.get(status, StatusError)


def is_transient(status: int, body: str) -> bool:
    return (status in (408, 409, 429) or status >= 500) and "insufficient_quota" not in body


def scrub(text: str, key: str | None) -> str:
    """A short quotation from a server. Words that hold a piece of the key go, since servers echo keys half masked."""
    words = text[:2000].split()
    if key:
        size = min(len(key), 6)
        pieces = {key[start : start + size] for start in range(len(key) - size + 1)}
        words = ["[key]" if "***" in word or any(piece in word for piece in pieces) else word for word in words]
    quotation = "".join(filter(str.isprintable, " ".join(words)))
    return quotation if len(quotation) <= 300 else quotation[:300] + "..."


def complaint(body: Any) -> str:
    """The message in an error body of any shape."""
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        body = inner
    return body if isinstance(body, str) else json.dumps(body)


def status_error(name: str, status: int, headers: Mapping[str, str], body: bytes, key: str | None) -> KenrouteError:
    text = body.decode(errors="replace")
    try:
        said = scrub(complaint(json.loads(text)), key)
    except (ValueError, RecursionError):
        said = scrub(re.sub(r"<[^<>]*>", " ", text[:4000]), key)
    if status == 413 or (status in (400, 422) and _OVERFLOW.search(text)):
        return TooLong(f"the prompt is too long for {name} ({said}); shorten it or add a tier with a larger context")
    retryable = is_transient(status, text) and headers.get("x-should-retry") != "false"
    fix = _FIXES.get(status, "try later" if retryable else "see the server's log")
    if status == 401:
        fix = "check the key in the variable that api_key_env names" if key else "give the tier an api_key_env"
    elif status < 400:
        fix = "redirects are not followed, so give the final url"
    elif status == 402 or "insufficient_quota" in text:
        fix = "check the account's billing"
    return kind_of(status)(
        f"{name} answered HTTP {status}{f' ({said})' if said else ''}; {fix}",
        retryable=retryable,
        retry_after=_retry_after(headers) if retryable else None,
    )


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for header, scale in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        try:
            seconds = float(headers.get(header, "")) * scale
        except ValueError:
            try:
                seconds = parsedate_to_datetime(headers.get(header, "")).timestamp() - time.time()
            except (ValueError, OverflowError):
                continue
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    return None


class CoolDown:
    """Fails fast while a tier looks dead. After the pause, one more failure starts the next and one success ends it."""

    def __init__(self, name: str, seconds: float) -> None:
        self._name, self._seconds = name, seconds
        self._strikes, self._until, self._cause = 0, 0.0, ""

    def check(self) -> None:
        if (left := self._until - time.monotonic()) > 0:
            message = f"{self._name} is cooling down for {math.ceil(left)} s more. Its last failure: {self._cause}"
            raise TierError(message, retryable=True, retry_after=left)

    def succeeded(self) -> None:
        self._strikes, self._until = 0, 0.0

    def failed(self, cause: str, asked_to_wait: float = 0) -> None:
        self._strikes += 1
        self._cause = cause
        pause = self._seconds if self._strikes >= STRIKES else min(asked_to_wait, self._seconds)
        self._until = max(self._until, time.monotonic() + pause)
