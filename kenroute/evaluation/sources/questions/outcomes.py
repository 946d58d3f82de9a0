"""What models are already known to have done on a row."""

import math
from dataclasses import dataclass
from typing import Any

from kenroute.errors import InputError
from kenroute.evaluation.sources.reading.fields import field_name, is_given, plain, structured
from kenroute.records import Json, as_text
from kenroute.textfiles import whole

UNNAMED = "logged"  # the model of a reply whose file does not name one
COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens")
_TRUTH = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
_ALIASES = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens"}


@dataclass(frozen=True)
class LoggedOutcome:
    """What a route is already known to have done on a question."""

    correct: bool | None = None
    answer: str | None = None
    cost: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None  # this and the next are among the input tokens
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None  # among the output tokens
    mean_logprob: float | None = None
    finish_reason: str | None = None
    tool_calls: list[dict[str, str]] | None = None  # each with name and arguments
    model: str | None = None  # who answered, where the outcome goes by a route's name
    provider: str | None = None  # whose server the log shows to have answered
    rated: bool | None = None  # `correct` is a user's feedback, which counts beside a reference's answer too


_FIELDS = LoggedOutcome.__dataclass_fields__


def logged_outcomes(row: Json) -> dict[str, LoggedOutcome]:
    """From `outcomes`, and from flat columns such as outcomes.strong.correct."""
    raw = structured(row.get("outcomes"), "outcomes")
    if not isinstance(raw, dict | None):
        raise InputError('outcomes maps route or model names to results, such as {"strong": {"correct": true}}')
    found = {route: _spelt(logged) for route, logged in (raw or {}).items() if logged is not None}
    for column, cell in row.items():
        if not column.startswith("outcomes.") or not is_given(cell) or cell != cell:
            continue
        route, _, name = column.removeprefix("outcomes.").rpartition(".")
        if route and _name(name) in _FIELDS:
            found.setdefault(route, {})[_name(name)] = cell
        elif not (route and name.isalpha()):  # the whole outcome, of a model whose name may hold a dot
            route = column.removeprefix("outcomes.")
            found[route] = _spelt(structured(cell, column) if str(cell).startswith("{") else cell)
    return {route: _outcome(route, logged) for route, logged in found.items()}


def _name(key: str) -> str:
    name = key if key in _FIELDS else field_name(key)
    return _ALIASES.get(name, name)


def _spelt(logged: Any) -> Json:
    if not isinstance(logged, dict):
        return {"correct": logged}
    return {_name(key): value for key, value in logged.items() if value == value}  # NaN is pandas' missing value


def _outcome(route: str, logged: Json) -> LoggedOutcome:
    said, answer = logged.get("correct"), logged.get("answer")
    correct = _TRUTH.get(str(said).strip().lower())
    if said is not None and correct is None:
        raise InputError(f"outcomes.{route}.correct is {str(said)[:40]!r}; give true or false")
    if answer is not None and not isinstance(answer, str):
        raise InputError(f"outcomes.{route}.answer must be text")
    calls = tool_calls(structured(logged.get("tool_calls"), f"outcomes.{route}.tool_calls"))
    if calls and answer is None:
        answer = ""
    if correct is None and answer is None:
        raise InputError(f"outcomes.{route} has neither 'correct' nor 'answer'; give one")
    known: Json = {"correct": correct, "tool_calls": calls, "rated": logged.get("rated") is True or None}
    for name, value in logged.items():
        if value is None:
            continue
        if name in COUNTS:
            known[name] = round(_number(route, name, value))
        elif name in ("cost", "mean_logprob"):
            known[name] = _number(route, name, value)
        elif name in ("finish_reason", "model", "provider") and value:
            known[name] = str(value)
    return LoggedOutcome(answer=answer and whole(str(answer)), **known)


def tool_calls(calls: Any) -> list[dict[str, str]] | None:
    """From OpenAI's form, or from plain names and arguments."""
    found = []
    try:
        for call in calls or ():
            call = call.get("function") or call.get("custom") or call
            arguments = plain(call.get("arguments") or call.get("input")) or "{}"
            found.append({"name": str(call["name"]), "arguments": as_text(arguments)})
    except (KeyError, TypeError, AttributeError):
        raise InputError("tool_calls must be a list of objects with a name and arguments") from None
    return found or None


def _number(route: str, key: str, value: Any) -> float:
    sign = -1 if key == "mean_logprob" else 1
    try:
        if 0 <= sign * float(str(value)) < math.inf:
            return float(value)
    except ValueError:
        pass
    raise InputError(
        f"outcomes.{route}.{key} is {str(value)[:40]!r}; give a number, 0 or {'more' if sign > 0 else 'less'}"
    )
