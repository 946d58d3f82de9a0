"""A request that is over, and what those who watch a router are told."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kenroute.cascades.needs import Draft
from kenroute.cascades.spending.account import Account
from kenroute.cascades.staying import Rates
from kenroute.errors import InputError, KenrouteError
from kenroute.messages.conversation import prompt_bytes
from kenroute.messages.queries import Query, leading_system
from kenroute.models.specs import ModelSpec
from kenroute.policies.schema import Policy
from kenroute.records import Decision, Json, Result, Usage
from kenroute.signals.signal import Key

if TYPE_CHECKING:
    from kenroute.router.operations.comparisons import Comparison

Ending = Decision | KenrouteError
_ID = re.compile(r"(?:chatcmpl-|msg_|resp_)?([0-9a-f]{32})")
_NAME = 60  # characters of an application's name


@dataclass(frozen=True)
class Ended:
    id: str
    query: Query
    outcome: Ending
    policy: Policy
    seconds: float
    decide_only: bool
    is_pinned: bool
    drafts: Mapping[str, Draft] = field(default_factory=dict)  # by route
    account: Account | None = None

    @property
    def kind(self) -> str:
        return "decide" if self.decide_only else "ask"


class Observer:
    """Is told what happens, from any thread. The server's metrics and its learner are two."""

    keeps_feedback = False

    def finished(self, request: Ended) -> None:
        pass

    def billed(self, request: Ended, cost: float) -> None:
        """A request that ended in an error was paid for, perhaps after it had ended."""

    def rated(self, request_id: str, score: float) -> None:
        pass

    def compared(self, mode: str, comparison: "Comparison | KenrouteError") -> None:
        """`mode` is shadow, audit or watch."""

    def learnt(self, cost: float) -> None:
        """Learning has spent this much more."""

    def predicted(self, key: Key, value: float) -> None:
        """A calibrated signal was computed."""


def checked_feedback(request_id: object, score: object) -> tuple[str, float]:
    """The id may be a reply's own, which holds the request's."""
    found = _ID.fullmatch(request_id.strip()) if isinstance(request_id, str) else None
    if not found:
        raise InputError(f"{str(request_id)[:80]!r} is no request's id; give a result's request_id, or a reply's id")
    if not isinstance(score, int | float) or not 0 <= score <= 1:
        raise InputError(f"score is {str(score)[:40]!r}; give a number from 0, for wrong, to 1, for right")
    return found[1], float(score)


def application_of(query: Query) -> str:
    """A name from what it sends with every request. Dates and ids are masked."""
    if system := leading_system(query.messages):
        opening = re.split(r"(?<=[.!?])\s|\n", system[0].text[: 4 * _NAME].strip())[0]
        return re.sub(r"\d[\d:./-]{2,}", "#", opening)[:_NAME]
    if tools := sorted(str((tool.get("function") or tool).get("name")) for tool in query.settings.tools):
        return f"tools: {', '.join(tools)}"[:_NAME]
    schema = (query.settings.response_format or {}).get("json_schema") or {}
    return f"JSON: {schema['name']}"[:_NAME] if schema.get("name") else ""


def dearest_model(policy: Policy) -> str:
    """What a policy is compared with, where nothing else names its baseline."""
    audit = policy.operations.audit
    if named := policy.operations.shadow or (audit and audit.route):
        return policy.model_of(named)

    def rate(model: str) -> float:
        rates = policy.models[model].rates
        return rates.input_per_million + rates.output_per_million if rates else 0.0

    return max((route.model for route in reversed(policy.answering)), key=rate)


def at_the_baseline(request: Ended, name: str, spec: ModelSpec) -> Json | None:
    """What the baseline would have charged: `cost` where it answered, or else the served tokens at its prices.

    A conversation's earlier turns count as cached there, so that no saving is claimed that its cache would have made.
    """
    result, price = request.outcome, spec.rates
    if not isinstance(result, Result) or price is None or request.policy.cost_unit != "usd":
        return None
    model = spec.model_name or name
    for route, draft in request.drafts.items():
        is_its = any(route in (one.name, f"{one.name}+docs") and one.model == name for one in request.policy.all_routes)
        if is_its and not draft.error:
            return {"model": model, "cost": sum(draft.work.values())}
    used, messages = result.answer_usage, request.query.messages
    if any(one.name == result.route and request.policy.in_process(one.model) for one in request.policy.answering):
        # A local model's count includes the policy's own prompt, which the baseline would not get.
        used = Usage(min(used.input_tokens, prompt_bytes(request.query) // 4 + 4 * len(messages)), used.output_tokens)
    cached = used.cached_tokens
    last_reply = max((n for n, message in enumerate(messages) if message.role == "assistant"), default=0)
    if last_reply and Rates.of(price).stored(used):
        earlier = prompt_bytes(Query(messages[:last_reply], request.query.settings))
        cached = max(cached, int(used.input_tokens * earlier / max(prompt_bytes(request.query), 1)))
    read = Usage(used.input_tokens, 0, cached, min(used.cache_write_tokens, used.input_tokens - cached))
    whole = price.of(read + Usage(0, used.output_tokens))
    return {"model": model, "input": price.of(read), "output": whole - price.of(read)}
