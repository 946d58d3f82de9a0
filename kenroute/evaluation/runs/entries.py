"""Drafts and their work as the journal holds them, and what that work costs under a policy's prices."""

import math
from dataclasses import asdict, fields, replace

from kenroute.cascades.costs import price, priced
from kenroute.cascades.needs import Done, Draft, Reading, Spent
from kenroute.errors import KenrouteError, SignalError, TooLong, Unsupported
from kenroute.measures.case import Spend
from kenroute.messages.thinking import split_thinking
from kenroute.policies.schema import Policy, Route
from kenroute.records import Json, Passage, ToolCall, Usage, filled
from kenroute.signals.methods.likelihood import logprob_odds

LOGGED = ("mean_logprob", "logprob_odds", "answer_tokens", "cut_off")  # the answer's signals that a log can give
_ERRORS = {"too_long": TooLong, "unsupported": Unsupported, "signal": SignalError}
_COUNTS = [field.name for field in fields(Usage) if field.name.endswith("_tokens")]


def error_entry(error: KenrouteError) -> Json:
    return {"error": next(name for name, kind in _ERRORS.items() if isinstance(error, kind)), "reason": str(error)}


def parse_error(entry: Json) -> KenrouteError:
    return _ERRORS[entry["error"]](entry["reason"])


def work_entry(done: Done) -> Json:
    """`spent` is the work in tokens, and `work` what it cost when it was done."""
    spent = {}
    for unit, spends in done.spent.items():
        if counted := list(filter(None, map(_spend_entry, spends))):
            spent[unit] = counted
    return filled({"work": done.work, "spent": spent})


def parse_spent(entry: Json) -> Spent:
    spent = {}
    for unit, cost in entry.get("work", {}).items():
        spends = []
        for one in entry.get("spent", {}).get(unit) or [{}]:
            usage = Usage(**one["usage"]) if "usage" in one else Spend.usage  # the default, shared
            spends.append(Spend(one.get("model"), usage, one.get("tflop", 0.0), cost))
            cost = 0.0  # the first stands for the unit, until its tokens are priced
        spent[unit] = tuple(spends)
    return spent


def draft_entry(draft: Draft) -> Json:
    if draft.error:
        return error_entry(draft.error) | work_entry(draft)
    return work_entry(draft) | {
        "text": draft.text,
        "finish_reason": draft.finish_reason,
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in draft.tool_calls],
        "sources": [asdict(passage) for passage in draft.sources],
        "model": draft.model,
        "usage": [getattr(draft.usage, name) for name in _COUNTS],
        "tokens": [int(token) for token in draft.tokens],
        **filled({"checked": draft.checked, "broken": draft.broken, "version": draft.version}),
    }


def parse_draft(entry: Json) -> Draft:
    spent = parse_spent(entry)
    if "error" in entry:
        return Draft(spent=spent, error=parse_error(entry))
    return Draft(
        entry["text"],
        entry["finish_reason"],
        _tool_calls(entry),
        sources=tuple(Passage(**passage) for passage in entry["sources"]),
        model=entry["model"],
        usage=Usage(*entry["usage"]),
        tokens=tuple(entry["tokens"]),
        spent=spent,
        checked=tuple(entry["checked"]) if "checked" in entry else None,
        broken=entry.get("broken"),
        version=entry.get("version", ""),
    )


def logged_draft(policy: Policy, route: str, logged: Json, *, repriced: bool) -> Draft:
    """The log's own cost counts, unless it has none or the model has been given a new price."""
    usage, cost = Usage(**{name: logged.get(name) or 0 for name in _COUNTS}), logged.get("cost")
    spend = Spend(cost=cost or 0.0)
    if has_tokens(logged) and (repriced or cost is None):
        spend = Spend(policy.model_of(route), usage, cost=spend.cost)
    spent = priced(policy, {f"logged:{route}": (spend,)})
    text = logged.get("answer")
    if text is None:
        text = "" if logged.get("tool_calls") else "(logged)"
    text = split_thinking(text)[1]
    return Draft(text, logged.get("finish_reason") or "stop", _tool_calls(logged), usage=usage, spent=spent)


def logged_reading(name: str, logged: Json) -> Reading | None:
    """One of the LOGGED signals, where the log gives what it needs."""
    if name == "cut_off":
        return Reading(float(logged.get("finish_reason") == "length"))
    given = logged.get("output_tokens" if name == "answer_tokens" else "mean_logprob")
    if given is None or name not in LOGGED:
        return None
    return Reading(logprob_odds(given) if name == "logprob_odds" else float(given))


def has_tokens(logged: Json) -> bool:
    return logged.get("input_tokens") is not None and logged.get("output_tokens") is not None


def with_tokens(policy: Policy, route: Route, draft: Draft) -> Draft:
    """Version 1 kept costs, and beside them each answer's usage. Where that explains the cost, it is what was spent."""
    unit, spend = f"answer:{route.name}", Spend(route.model, draft.usage)
    cost = draft.work.get(unit, 0.0)
    if not draft.has_fixed_cost or "prompt" in draft.spent or not math.isclose(price(policy, spend), cost):
        return draft
    return replace(draft, spent={**draft.spent, unit: (replace(spend, cost=cost),)})


def _spend_entry(spend: Spend) -> Json:
    usage = filled(vars(spend.usage))
    if spend.usage.reported_cost is not None:  # a free call is no blank
        usage["reported_cost"] = spend.usage.reported_cost
    return filled({"model": spend.model, "usage": usage, "tflop": spend.tflop})


def _tool_calls(entry: Json) -> tuple[ToolCall, ...]:
    return tuple(ToolCall("", call["name"], call["arguments"]) for call in entry.get("tool_calls") or ())
