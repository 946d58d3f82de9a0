"""Sends the gate's probes to a model behind a URL, and books what they cost."""

import asyncio
from collections.abc import Sequence

from kenroute.capabilities import Capability
from kenroute.cascades.spending.account import Account
from kenroute.cascades.spending.meter import Meter
from kenroute.errors import KenrouteError
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.http_gate import PROBES
from kenroute.measures.workbench import Workbench
from kenroute.records import Usage
from kenroute.signals.evidence import Evidence
from kenroute.signals.registry import raw_signal
from kenroute.signals.signal import Key


def probes_due(bench: Workbench, keys: Sequence[Key], case: Case) -> list[type[Evidence]]:
    if bench.policy.gives(bench.policy.gate_model, Capability.STATES):
        return []
    kinds = dict.fromkeys(raw_signal(key.name).needs for key in keys)
    return [kind for kind in kinds if kind in PROBES and (kind, None) not in case.measured]


async def send_probes(bench: Workbench, keys: Sequence[Key], case: Case, account: Account) -> None:
    """Fill the case's `measured`. The probes go out at the same time."""
    await asyncio.gather(*(_send(bench, kind, case, account) for kind in probes_due(bench, keys, case)))


async def _send(bench: Workbench, kind: type[Evidence], case: Case, account: Account) -> None:
    policy, probe = bench.policy, PROBES[kind]
    meter = Meter(bench, policy.gate_model, account, case.call)
    prompt = meter.attach(probe.prompt(policy, case))
    evidence: Evidence | KenrouteError
    try:
        evidence = probe.evidence(policy, case, await bench.backend(policy.gate_model).answer(prompt))
    except KenrouteError as error:
        evidence = error
    finally:
        account.settle_all(meter.reserved, 0.0)
    account.pay({probe.unit: 0.0})  # the meter has paid for it
    usage = sum((spend.usage for spend in meter.settled), Usage())
    case.measured[kind, None] = Measured(evidence, {probe.unit: Spend(policy.gate_model, usage)})
