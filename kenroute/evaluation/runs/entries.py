"""Drafts and their work as the journal holds them, and what that work costs under a policy's prices."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, fields, replace
from typing import Any

from kenroute.cascades.costs import price
from kenroute.cascades.needs import Draft, Reading, Spent, Work
from kenroute.errors import KenrouteError, SignalError, TooLong, Unsupported
from kenroute.evaluation.runs.journal import Entry
from kenroute.measures.case import Spend
from kenroute.messages.thinking import split_thinking
from kenroute.policies.schema import Policy
from kenroute.records import Passage, ToolCall, Usage
from kenroute.signals.methods.likelihood import logprob_odds

LOGGED = ("mean_logprob", "logprob_odds", "answer_tokens", "cut_off")  # the answer's signals that a log can give
_ERRORS = {"too_long": TooLong, "unsupported": Unsupported, "signal": SignalError}
_COUNTS = [field.name for field in fields(Usage) if field.name.endswith("_tokens")]


def error_entry(error: KenrouteError) -> Entry:
    return {"error": next(name for name, kind in _ERRORS.items() if isinstance(error, kind)), "reason": str(error)}


def parse_error(entry: Entry) -> KenrouteError:
    return _ERRORS[entry["error"]](entry["reason"])


def work_entry(done: Draft | Reading) -> Entry:
    """`spent` is the work in tokens, and `work` what it cost when it was done."""
    spent = {unit: [_spend_entry(spend) for spend in spends] for unit, spends in done.spent.items()}
    return _without_blanks({"work": dict(done.work), "spent": spent})


def parse_spent(entry: Entry) -> Spent:
    return {
        unit: tuple(Spend(one.get("model"), Usage(**one.get("usage", {})), one.get("tflop", 0.0)) for one in spends)
        for unit, spends in entry.get("spent", {}).items()
    }


def draft_entry(draft: Draft) -> Entry:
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
        **_without_blanks({"checked": draft.checked, "broken": draft.broken, "version": draft.version}),
    }


def parse_draft(entry: Entry) -> Draft:
    work, spent = entry.get("work", {}), parse_spent(entry)
    if "error" in entry:
        return Draft(work=work, spent=spent, error=parse_error(entry))
    return Draft(
        entry["text"],
        entry["finish_reason"],
        _tool_calls(entry),
        sources=tuple(Passage(**passage) for passage in entry["sources"]),
        model=entry["model"],
        usage=Usage(*entry["usage"]),
        tokens=tuple(entry["tokens"]),
        work=work,
        spent=spent,
        checked=tuple(entry["checked"]) if "checked" in entry else None,
        broken=entry.get("broken"),
        version=entry.get("version", ""),
    )


def logged_draft(policy: Policy, route: str, logged: Mapping[str, Any], *, repriced: bool) -> Draft:
    """The log's own cost counts, unless it has none or the model has been given a new price."""
    unit, usage = f"logged:{route}", Usage(**{name: logged.get(name) or 0 for name in _COUNTS})
    counted = logged.get("input_tokens") is not None and logged.get("output_tokens") is not None
    spent = {}
    if counted and (repriced or logged.get("cost") is None):
        spent[unit] = (Spend(policy.route(route).model, usage),)
    work = priced_again(policy, {unit: logged.get("cost") or 0.0}, spent)
    text = logged.get("answer")
    if text is None:
        text = "" if logged.get("tool_calls") else "(logged)"
    text = split_thinking(text)[1]
    return Draft(text, logged.get("finish_reason") or "stop", _tool_calls(logged), usage=usage, work=work, spent=spent)


def logged_reading(name: str, logged: Mapping[str, Any]) -> Reading | None:
    """One of the LOGGED signals, where the log gives what it needs."""
    if name == "cut_off":
        return Reading(float(logged.get("finish_reason") == "length"))
    given = logged.get("output_tokens" if name == "answer_tokens" else "mean_logprob")
    if given is None or name not in LOGGED:
        return None
    return Reading(logprob_odds(given) if name == "logprob_odds" else float(given))


def priced_again(policy: Policy, work: Work, spent: Spent, repriced: Collection[str] = ()) -> Work:
    """Work keeps its recorded cost where it has no tokens, or where only the model's weights could tell their cost.

    For the models in `repriced`, the policy's price overrules what their provider said that a call cost.
    """
    now = dict(work)
    for unit, billed in spent.items():
        spends = [replace(s, usage=replace(s.usage, reported_cost=None)) if s.model in repriced else s for s in billed]
        if all(is_priceable(policy, spend.model) for spend in spends):
            now[unit] = sum(price(policy, spend, lambda model: 0.0) for spend in spends)
    return now


def is_priceable(policy: Policy, model: str | None) -> bool:
    if model is None:
        return True
    return model in policy.models and (policy.cost_unit == "usd" or policy.models[model].parameters is not None)


def with_tokens(policy: Policy, route: str, draft: Draft) -> Draft:
    """Version 1 kept costs, and beside them each answer's usage. Where that explains the cost, it is what was spent."""
    if draft.error or draft.spent or all(one.name != route for one in policy.routes):
        return draft
    unit = f"answer:{route}"
    spent = {unit: (Spend(policy.route(route).model, draft.usage),)}
    cost, now = draft.work.get(unit, 0.0), priced_again(policy, {}, spent).get(unit)
    if now is None or "prompt" in draft.work or abs(now - cost) > 1e-9 * cost:
        return draft
    return replace(draft, spent=spent)


def _spend_entry(spend: Spend) -> Entry:
    usage = _without_blanks(vars(spend.usage))
    if spend.usage.reported_cost is not None:  # a free call is no blank
        usage["reported_cost"] = spend.usage.reported_cost
    return _without_blanks({"model": spend.model, "usage": usage, "tflop": spend.tflop})


def _without_blanks(entry: Mapping[str, Any]) -> Entry:
    return {name: value for name, value in entry.items() if value}


def _tool_calls(entry: Mapping[str, Any]) -> tuple[ToolCall, ...]:
    return tuple(ToolCall("", call["name"], call["arguments"]) for call in entry.get("tool_calls") or ())
