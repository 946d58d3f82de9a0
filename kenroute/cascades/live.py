"""Meets the route loop's needs from real models and retrievers."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

from kenroute.capabilities import Capability
from kenroute.cascades.drafting import Drafting, restore
from kenroute.cascades.needs import Admit, Answer, Consult, Draft, Finish, Need, Read
from kenroute.cascades.plan import Plan
from kenroute.cascades.reading import read
from kenroute.cascades.ticket import Ticket
from kenroute.cascades.walk import Walk
from kenroute.concurrency import interruptible
from kenroute.errors import KenrouteError, Unsupported
from kenroute.measures.answers import refusal


async def drive(plan: Plan, ticket: Ticket, known: Mapping[str | None, Draft] = {}) -> Walk:
    """Take one query down the routes. Those in `known` have answered it already."""
    walk = Walk(plan)
    draftings: dict[str, Drafting] = {}

    async def answer(route: str, share: float | None = None) -> Draft:
        if route in known:
            restore(ticket, route, known[route])  # it may be another route's second opinion
            return known[route]
        draftings[route] = Drafting(ticket, route, plan.captured(route), share)
        return await draftings[route].draft()

    async def meet(need: Need) -> object:
        match need:
            case Admit(route):
                return await admit(route, ticket)
            case Read(keys):
                return await read(keys, ticket)
            case Answer(route):
                return await answer(route)
            case Consult(routes):
                share = ticket.account.room / len(routes)
                return await asyncio.gather(*(answer(route, share) for route in routes))
            case Finish(route, keep):
                return await draftings[route].finish(keep)

    steps, reply = walk.go(decide_only=not ticket.will_answer), None
    try:
        async with interruptible(ticket.call):
            with suppress(StopIteration):
                while True:
                    reply = await meet(steps.send(reply))
    except KenrouteError as error:
        walk.error = error
    finally:
        for drafting in draftings.values():
            await drafting.abandon()
        await ticket.account.written()
    return walk


async def admit(route: str, ticket: Ticket) -> Unsupported | None:
    policy = ticket.bench.policy
    if policy.gives(policy.route(route).model, Capability.TOKENS):  # counting them may load the tokenizer
        return await ticket.together(refusals, route)
    return refusals(route, [ticket])[0]


def refusals(route: str, tickets: Sequence[Ticket]) -> list[Unsupported | None]:
    return [refusal(ticket.bench, ticket.bench.policy.route(route), ticket) for ticket in tickets]
