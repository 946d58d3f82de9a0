"""A finished walk, as the records that callers get."""

from collections.abc import Sequence
from dataclasses import replace

from kenroute.cascades.walk import Walk
from kenroute.measures.case import Case
from kenroute.records import Citation, Cost, Decision, Result
from kenroute.signals.evidence import Support


def decision_of(walk: Walk, warnings: Sequence[str], seconds: float) -> Decision:
    policy = walk.plan.policy
    return Decision(
        action=policy.action(walk.route) if walk.route else "abstain",
        route=walk.route.name if walk.route else None,
        signals=walk.signals,
        steps=tuple(walk.steps),
        warnings=tuple(dict.fromkeys(warnings)),
        cost=Cost(walk.cost, policy.cost_unit, seconds, walk.work),
    )


def result_of(walk: Walk, decision: Decision, case: Case) -> Result:
    result = Result(**vars(decision), answer=walk.plan.policy.abstain.message, verified=None, usage=walk.usage)
    if (draft := walk.draft) is None:
        return result
    return replace(
        result,
        answer=draft.text,
        verified=walk.verified,
        checked_tokens=walk.checked_tokens,
        sources=draft.sources,
        citations=_citations(case, decision.route),
        finish_reason=draft.finish_reason,
        tool_calls=draft.tool_calls,
        model=draft.model,
        thinking=draft.thinking,
        refusal=draft.text if draft.refused else None,
        logprobs=draft.logprobs,
        state=draft.state,
    )


def _citations(case: Case, route: str | None) -> tuple[Citation, ...]:
    found = case.measured.get((Support, route))
    return found.evidence.citations if found and isinstance(found.evidence, Support) else ()
