"""Reading a finished answer through a local model in one pass: another model's, or a recorded one."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from kenroute.errors import KenrouteError, Unsupported
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.inside.capture import capture_for
from kenroute.measures.inside.second_pass import run_each
from kenroute.measures.workbench import Workbench
from kenroute.models.engine.engine import Forced
from kenroute.models.engine.scheduler import Job
from kenroute.records import Usage
from kenroute.signals.evidence import AnswerGeometry, AnswerLogprobs, Evidence, ProxyReading


def reread(
    bench: Workbench, model: str, route: str, kinds: Collection[type[Evidence]], cases: Sequence[Case]
) -> list[Forced | KenrouteError]:
    """What `model` would have captured had it given the route's answer."""
    local, capture = bench.local(model), capture_for(bench.policy, kinds)
    engine, own = local.engine, bench.policy.route(route).model == model

    def job(case: Case) -> Job[Forced]:
        prompt, answer = case.answered[route].prompt, case.answered[route].generation
        if any(message.media for message in prompt.messages):
            raise Unsupported(f"{local.name} reads text only, so it cannot check an answer about an image")
        tokens = answer.tokens if own else local.chat.encode_text(answer.text)
        if not own and (answer.finish_reason != "length" or not tokens):
            tokens += (local.chat.eos,)
        ids = local.chat.fit(prompt.messages, len(tokens), prompt.settings)
        case.reserve(Spend(model, Usage(len(ids) + len(tokens), 0)))
        return engine.force(ids, engine.prefix(prompt.fixed), tokens, capture, case.call)

    return run_each(engine, cases, job)


def recapture(bench: Workbench, route: str, kinds: Collection[type[Evidence]], cases: Sequence[Case]) -> None:
    """Give recorded answers the evidence that serving captures for nothing while it decodes."""
    for case, again in zip(cases, reread(bench, bench.policy.route(route).model, route, kinds, cases), strict=True):
        if isinstance(again, KenrouteError):
            case.measured |= {(kind, route): Measured(again) for kind in kinds}
            continue
        answered = case.answered[route]
        evidence = {**answered.generation.evidence, **again.evidence}
        generation = replace(answered.generation, evidence=evidence, logprobs=again.logprobs)
        case.answered[route] = replace(answered, generation=generation)


def proxy_reading(bench: Workbench, route: str, cases: Sequence[Case]) -> list[Measured]:
    gate, found = bench.policy.gate_model, []
    for reading in reread(bench, gate, route, (AnswerLogprobs, AnswerGeometry), cases):
        if isinstance(reading, KenrouteError):
            found.append(Measured(reading))
            continue
        geometry = reading.evidence[AnswerGeometry]
        assert isinstance(geometry, AnswerGeometry)
        spend = Spend(gate, Usage(reading.computed, 0))
        found.append(Measured(ProxyReading(reading.logprobs, geometry), {f"proxy:{route}": spend}))
    return found
