"""What a server's failure means. Providers give one cause many statuses, so its words count for more."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from kenroute.errors import KenrouteError, RemoteError, TooLong, Unsupported
from kenroute.models.backend import Prompt
from kenroute.records import parsed

# Matched in this order, against the error's message and codes in lower case.
_NO_CREDIT = re.compile(
    r"insufficient[_ ](quota|balance|credits?|funds)|credit balance is too low|billing_(hard_limit|not_active|error)"
    r"|available credits|(out of|more) credits|spending limit|budget (has been )?exceeded|exceeded_current_quota"
)
_OVER_ANY_MINUTE = re.compile(r"request too large")  # sent as a rate limit, though no wait would help
_RATE = re.compile(r"rate[ _-]?limit|too many requests|resource[_ ]exhausted|throttl|per (min|second)|\b[tr]pm\b")
_OVERFLOW = re.compile(
    r"context[ _](length|size|window|limit)|maximum context|(prompt|input) (is )?too long|maximum (prompt|model) length"
    r"|maximum number of tokens allowed|input tokens? (count )?.{0,20}exceed|reduce the length of the (messages|prompt)"
    r"|`inputs` tokens \+|model token limit|range of input length|request_too_large|max_model_len"
    r"|(prompt|input|message)\w* (token count|tokens?|length)\b.{0,30}(exceed|over the|too l)|too many (input )?tokens"
    r"|exceeds? (the )?(\w+'s |available |maximum )*(context|token limit)|longer than the (model|maximum)"
)
_BAD_KEY = re.compile(r"api[ _-]?key (is )?(not valid|invalid|expired)|(invalid|incorrect)[ _](x-)?api[ _-]?key")
_FILTERED = re.compile(
    r"content[_ ](filter|policy|management policy|exists risk)|was flagged|requires moderation|prohibited_content"
    r"|data_inspection_failed|usage polic|policy_violation"
)
_CANNOT_TAKE = re.compile(
    r"(image|audio|vision|multimodal)\w*( inputs?| content)? (is|are) (not|only) supported|not a multimodal model"
    r"|(does not|doesn't|endpoints found that) supports? (image|audio|vision|multimodal|tool(s\b| use| call)|function)"
    r"|unknown variant `image_url`|tools param requires|tool choice requires --|at most 0 image"
)
_ECHO = re.compile(r"""["']input["']: |input_value=""")  # pydantic quotes the request, whose words mean nothing here
_URL = re.compile(r"https?://\S+")
_QUOTATION = range(8, 25)  # characters: the shortest text that is looked for in an error, and the most of each end
_WAIT = re.compile(r"(?:try again|retry)(?: in| after|delay\W+) ?(?:(\d+)m(?!s))?([\d.]+) ?(ms|s)")
_STATUSES = {  # for an error inside a 200, which may have no number
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "invalid_image": 400,
    "invalid_argument": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "model_not_found": 404,
    "rate_limit_error": 429,
}
_FIXES = {
    400: "check the settings, or the model's api, tools, images and omit keys",
    403: "check what the key is allowed to use",
    404: "check the model's name, and its url, which usually ends in /v1",
}


class StatusError(RemoteError):
    """A model answered with an error. The kind is in the class, so that it survives a rewording of the message."""

    status = 0
    said = ""  # the server's own words and codes, in lower case
    quotes_request = False  # if so, a caller may have chosen its words, and nothing in them may affect another


class KeyRefused(StatusError):
    pass


class RateLimited(StatusError):
    pass


class RequestRefused(StatusError):
    pass


class Filtered(RequestRefused):
    """The provider's content filter refused the prompt."""


class Unreachable(RemoteError):
    pass


class TimedOut(RemoteError):
    """The model fell silent. It may still have run, and billed."""


def scrub(text: str, key: str | None) -> str:
    """A short quotation from a server. Words that hold a piece of the key go, since servers echo keys half masked."""
    words = text[:2000].split()
    if key:
        size = min(len(key), 6)
        pieces = {key[start : start + size] for start in range(len(key) - size + 1)}
        words = ["[key]" if "***" in word or any(piece in word for piece in pieces) else word for word in words]
    quotation = "".join(filter(str.isprintable, " ".join(words)))
    return quotation if len(quotation) <= 300 else quotation[:300] + "..."


def complaint(body: Any) -> tuple[str, list[Any]]:
    """The message in an error body of any shape, and the codes on the way to it."""
    codes: list[Any] = []
    while isinstance(body, dict | list) and body:
        if isinstance(body, list):  # Gemini wraps its error in one, and FastAPI lists its findings
            body = body[0]
            continue
        codes += [body[key] for key in ("code", "status", "type", "param", "loc") if body.get(key)]
        details = body.get("details")
        codes += [f"retry in {one['retryDelay']}" for one in details or () if "retryDelay" in str(one)[:200]]
        raw = body["metadata"].get("raw") if isinstance(body.get("metadata"), dict) else None  # behind OpenRouter
        inner = _parsed(raw) if isinstance(raw, str) else raw
        if not (inner := inner or next(filter(None, map(body.get, ("error", "message", "detail", "msg"))), None)):
            break
        body = body["message"] if inner == body.get("error") and _is_title(inner, body) else inner
    return body if isinstance(body, str) else json.dumps(body, default=str), codes


def _is_title(error: object, body: dict[str, Any]) -> bool:
    """As in {"error": "Bad Request", "message": "the cause"}."""
    return isinstance(error, str) and isinstance(body.get("message"), str)


def _parsed(text: str) -> Any:
    return parsed(text) or re.sub(r"<[^<>]*>", " ", text[:4000])


def status_error(
    name: str, status: int, headers: Mapping[str, str], body: Any, key: str | None, prompt: Prompt | None = None
) -> KenrouteError:
    """`body` is bytes, or parsed JSON. With status 200, the error came inside a reply, and its code stands in."""
    if isinstance(body, bytes):
        body = _parsed(body.decode(errors="replace"))
    try:
        message, codes = complaint(body)
    except (TypeError, LookupError):
        message, codes = str(body), []
    own_words = _URL.sub(" ", _ECHO.split(message[:2000])[0])
    quoted, said = scrub(message, key), " ".join([own_words, *map(str, codes)]).lower()
    quotes_request = prompt is not None and _quotes(f"{message[:2000]} {said}".lower(), prompt)
    told = f"{name} answered HTTP {status}" if status != 200 else f"{name} reported an error"
    told += f" ({quoted})" if quoted else ""
    if status == 200:
        numbers = (int(code) for code in codes if re.fullmatch(r"[45]\d\d", str(code)))
        status = next(numbers, None) or next((n for word, n in _STATUSES.items() if word in said), 500)

    # A rate limit pauses every caller, so words count as one only where no caller can have written them.
    is_limit = status == 429 or (status not in (400, 422) and not quotes_request and bool(_RATE.search(said)))
    kind, fix, retryable = _meaning(status, said, bool(key), is_limit)
    retryable = retryable and headers.get("x-should-retry") != "false"
    if kind is TooLong:
        return TooLong(f"the prompt is too long for {name} ({quoted}); {fix}")
    wait = _retry_after(headers, "" if quotes_request else said) if retryable else None
    error = kind(f"{told}; {fix}", retryable=retryable, retry_after=wait)
    if isinstance(error, StatusError):
        # Not `quoted`: scrubbing a placeholder key such as "x" takes the fields' names with it.
        words = " ".join([own_words[:600], *map(str, codes)])
        error.said = (scrub(words, key) if key and len(key) > 12 else words).lower()
        error.status, error.quotes_request = status, quotes_request
    return error


def _quotes(said: str, prompt: Prompt) -> bool:
    """Whether an error holds the start or the end of a text of the request, or speaks of limits in its words."""
    settings = prompt.settings
    bodies = [settings.extra_body, settings.responses_body]
    turns = [message.to_openai() | {"role": ""} for message in prompt.messages]
    phrases = {found[0] for pattern in (_RATE, _WAIT) for found in pattern.finditer(said)}
    if any(phrase in name.lower() for body in bodies for name in body or () for phrase in phrases):
        return True
    for text in _texts([turns, settings.tools, settings.response_format, settings.stop, bodies]):
        text = text.strip().lower()
        ends = (text[: _QUOTATION[-1]], text[-_QUOTATION[-1] :])
        if any(len(end) in _QUOTATION and end in said for end in ends) or any(phrase in text for phrase in phrases):
            return True
    return False


def _texts(value: Any) -> Iterator[str]:
    """Every string in JSON-like data, less the names of its fields and kinds."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts([inner for name, inner in value.items() if name != "type"])
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner)


def _meaning(status: int, said: str, has_key: bool, is_limit: bool) -> tuple[type[KenrouteError], str, bool]:
    """The kind, the fix, and whether trying again may help."""
    shorten = "shorten it or add a model with a larger context"
    if status < 400:
        return StatusError, "redirects are not followed, so give the final url", False
    if status == 402 or _NO_CREDIT.search(said):
        return StatusError, "check the account's billing", False
    if _OVER_ANY_MINUTE.search(said):
        return TooLong, shorten, False
    if is_limit:
        return RateLimited, "lower the model's concurrency or try later", True
    if status == 413 or _OVERFLOW.search(said):
        return TooLong, shorten, False
    if status == 401 or _BAD_KEY.search(said):
        fix = "check the key in the variable that api_key_env names" if has_key else "give the model an api_key_env"
        return KeyRefused, fix, False
    if _FILTERED.search(said):
        return Filtered, "the provider's content filter refused this prompt", False
    if _CANNOT_TAKE.search(said):
        return Unsupported, "set images: false or tools: false on this model to skip it without a call", False
    if status in (504, 524):
        return TimedOut, "try later", True
    if status in (408, 409, 425, 498) or status >= 500:
        return StatusError, "try later", True
    kind = {400: RequestRefused, 422: RequestRefused, 403: KeyRefused}.get(status, StatusError)
    return kind, _FIXES.get(status, "see the server's log"), False


def _retry_after(headers: Mapping[str, str], said: str) -> float | None:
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
    if (found := _WAIT.search(said)) and re.fullmatch(r"\d{1,6}(\.\d+)?", found[2]):
        return 60 * int((found[1] or "0")[:6]) + float(found[2]) / (1000 if found[3] == "ms" else 1)
    return None
