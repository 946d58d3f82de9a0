"""Meets the route loop's needs from real models and retrievers."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from kenroute.capabilities import Capability
from kenroute.cascades.drafting import Drafting, restore
from kenroute.cascades.needs import Admit, Answer, Consult, Draft, Finish, Need, Read, Reading
from kenroute.cascades.plan import Plan
from kenroute.cascades.spending.meter import Meter
from kenroute.cascades.staying import Stay
from kenroute.cascades.ticket import Ticket
from kenroute.cascades.walk import Walk
from kenroute.concurrency import interruptible
from kenroute.errors import KenrouteError, SignalError, Unsupported
from kenroute.measures.answers import refusal
from kenroute.measures.case import Measured, Spend
from kenroute.measures.dispatch import measure
from kenroute.measures.http_gate import PROBES
from kenroute.policies.schema import Policy
from kenroute.records import Usage
from kenroute.signals.evidence import Evidence, Kind
from kenroute.signals.registry import needs_of, raw_signal
from kenroute.signals.signal import Key, Keys, Value


async def drive(plan: Plan, ticket: Ticket, known: Mapping[str | None, Draft] = {}, stay: Stay | None = None) -> Walk:
    """Take one query down the routes. Those in `known` have answered it already."""
    walk = Walk(plan, stay)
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
    if policy.gives(policy.model_of(route), Capability.TOKENS):  # counting them may load the tokenizer
        return await ticket.together(refusals, route)
    return refusals(route, [ticket])[0]


def refusals(route: str, tickets: Sequence[Ticket]) -> list[Unsupported | None]:
    return [refusal(ticket.bench, ticket.bench.policy.route(route), ticket) for ticket in tickets]


async def read(keys: Keys, ticket: Ticket) -> dict[Key, Reading]:
    policy = ticket.bench.policy
    kinds = dict.fromkeys(needs_of(key) for key in keys)
    due = [kind for kind in kinds if kind in PROBES and (kind, None) not in ticket.measured]
    if due and not policy.gate_gives_states:
        await asyncio.gather(*(_probe(kind, ticket) for kind in due))
    return await ticket.together(read_together, keys)


def read_together(keys: Sequence[Key], tickets: Sequence[Ticket]) -> list[dict[Key, Reading]]:
    """The part that keeps a thread busy."""
    bench = tickets[0].bench
    wanted = {key: (needs_of(key), key.scope) for key in keys}
    measure(bench, list(wanted.values()), tickets)
    readings: list[dict[Key, Reading]] = []
    for ticket in tickets:
        found = {key: ticket.measured[wanted[key]] for key in keys}
        spent = ticket.pay({unit: spend for one in found.values() for unit, spend in one.work.items()}, ticket.reserved)
        readings.append({})
        for key, one in found.items():
            value = _value(bench.policy, key.name, one.evidence)
            readings[-1][key] = Reading(value, spent={unit: spent[unit] for unit in one.work}, warnings=one.warnings)
    return readings


async def _probe(kind: Kind, ticket: Ticket) -> None:
    """Ask a gate behind a URL."""
    policy, probe = ticket.bench.policy, PROBES[kind]
    meter = Meter(ticket, policy.gate_model)
    evidence: Evidence | KenrouteError
    try:
        evidence = probe.evidence(policy, ticket, await meter.ask(probe.prompt(policy, ticket)))
    except KenrouteError as error:
        evidence = error
    ticket.paid.add(probe.unit)  # by the meter
    usage = sum((spend.usage for spend in meter.settled), Usage())
    ticket.measured[kind, None] = Measured(evidence, {probe.unit: Spend(policy.gate_model, usage)})


def _value(policy: Policy, name: str, evidence: Evidence | KenrouteError) -> Value | KenrouteError:
    if isinstance(evidence, KenrouteError):
        return evidence
    signal = raw_signal(name)
    try:
        raw = signal.compute(evidence, policy.options(name))
        value: Value = np.asarray(raw, dtype=np.float32) if signal.vector else float(raw)
    except KenrouteError as error:
        return error
    except Exception as error:  # a user's own signal may raise anything
        return SignalError(f"its function raised {error!r}")
    if not np.isfinite(value).all():
        return SignalError("it is not a finite number; if the model overflows, set dtype: float32")
    return value
