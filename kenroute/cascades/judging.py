"""A paid call to a judge, for tuning and for the comparisons that follow a request."""

import json

from kenroute.cascades.needs import Draft
from kenroute.cascades.spending.meter import Meter
from kenroute.cascades.ticket import Ticket
from kenroute.messages.queries import Settings
from kenroute.models.backend import Prompt

_VERDICT = Settings(max_tokens=2048, temperature=0.0)  # room for a judge that reasons first
_LOCAL_VERDICT = Settings(max_tokens=16, temperature=0.0)


async def verdict_of(judge: str, ticket: Ticket) -> str:
    """Its reply to the ticket's query."""
    settings = _LOCAL_VERDICT if ticket.bench.policy.in_process(judge) else _VERDICT
    prompt = Prompt(ticket.query.messages, settings, ticket.call, defaults=frozenset({"temperature"}))
    try:
        return (await Meter(ticket, judge).ask(prompt)).text
    finally:
        await ticket.account.written()


def shown(draft: Draft) -> str:
    calls = [f"Tool call: {json.dumps(call.name)} with {call.arguments}" for call in draft.tool_calls]
    return "\n".join([draft.text, *calls]).strip()
