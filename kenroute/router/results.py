"""A finished walk, as the records that callers get."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kenroute.cascades.needs import Draft
from kenroute.cascades.walk import Walk
from kenroute.errors import NotCarried, RemoteError, TooLong, Unsupported
from kenroute.measures.case import Case
from kenroute.messages.queries import BOOKKEEPING_FIELDS
from kenroute.models.backend import Generation
from kenroute.policies.schema import Policy
from kenroute.records import Citation, Cost, Decision, Result, Usage, distinct
from kenroute.router.binding import BoundProfile
from kenroute.signals.evidence import Support
from kenroute.signals.registry import KINDS


def outcome_of(walk: Walk, case: Case, started: float, policy_hash: str = "", notices: Sequence[str] = ()) -> Decision:
    """A Result, unless the case was only to be decided. Raises the walk's error, if it has one."""
    if walk.error:
        raise walk.error
    policy, profile = walk.policy, walk.plan.profile
    route = walk.route.name if walk.route else None
    caveats, certificate = walk.caveats, None
    if isinstance(profile, BoundProfile):
        caveats = caveats + _caveats(walk, case, profile)
        certificate = None if caveats else profile.certificate
    if certificate and route and route == certificate.get("excludes"):
        certificate = None  # the reference route is what the others were graded against
    decision = Decision(
        action=policy.action(walk.route) if walk.route else "abstain",
        route=route,
        signals=walk.signals,
        steps=tuple(walk.steps),
        warnings=distinct([*notices, *walk.warnings, *_passed_over(walk), *_unused(case, walk), *caveats]),
        cost=Cost(walk.cost, policy.cost_unit, case.call.clock.now() - started, walk.work),
        request_id=case.call.id,
        policy_hash=policy_hash,
    )
    if not case.will_answer:
        return decision
    draft = walk.draft or Draft(policy.abstain.message)
    said = case.answered[route].generation if route else Generation("", "stop", Usage())
    return Result(
        **vars(decision),
        answer=draft.text + walk.caveat,
        caveat=walk.caveat,
        verified=walk.verified,
        checked_tokens=walk.checked_tokens,
        sources=draft.sources,
        citations=_citations(case, route),
        finish_reason=draft.finish_reason,
        tool_calls=draft.tool_calls,
        model=draft.model,
        thinking=said.thinking,
        refusal=draft.text if said.refused else None,
        logprobs=said.raw_logprobs,
        state=said.state,
        usage=walk.usage,
        answer_usage=draft.usage,
        certificate=certificate,
    )


def _passed_over(walk: Walk) -> list[str]:
    """Or a cheap route could fail on every request, and only the bill would show it."""
    lines = []
    for route, error in walk.errors.items():
        was_asked = route in walk.drafts and walk.drafts[route].error is error
        if was_asked or isinstance(error, NotCarried | RemoteError):
            lines.append(f"route {route} was passed over: {error}")
    return lines


def _citations(case: Case, route: str | None) -> tuple[Citation, ...]:
    found = case.measured.get((Support, route))
    return found.evidence.citations if found and isinstance(found.evidence, Support) else ()


def _caveats(walk: Walk, case: Case, profile: BoundProfile) -> list[str]:
    """How this request differed from those that the profile was fitted on."""
    policy, query = walk.policy, case.query
    if query.settings.max_tokens and not _limit_mattered(case, walk):
        query = replace(query, settings=replace(query.settings, max_tokens=None))
    caveats = list(profile.query_caveats(query, was_read=any(key not in KINDS for key in walk.predicted)))
    # A route that cannot take a query was skipped in the certified run too. One that failed was not.
    out = [route for route, error in walk.errors.items() if not isinstance(error, Unsupported)]
    if out and policy.certificate:
        caveats.append(f"the certificate is for the whole policy, and route '{out[0]}' was out of service")
    return caveats + _moved_aliases(case, policy)


def _unused(case: Case, walk: Walk) -> list[str]:
    """A warning for the fields that only a remote model gets, where a local one answered."""
    settings = case.query.settings
    names = [name[:80] for name in settings.extra_body or () if name not in BOOKKEEPING_FIELDS]
    if settings.reasoning_effort:
        names.append("reasoning_effort")
    if not (names and walk.route and walk.draft) or not walk.policy.in_process(walk.route.model):
        return []
    return [f"{walk.draft.model} runs here, and does not use {', '.join(names)}"]


def _moved_aliases(case: Case, policy: Policy) -> list[str]:
    """A rejected draft counts too, since it decided the route."""
    if not (policy.certificate and policy.certificate.versions):
        return []
    caveats = []
    for route in policy.all_routes:
        then = policy.certificate.versions.get(route.model)
        now = case.answered[route.name].generation.version if route.name in case.answered else ""
        if then and now and now not in then:
            caveats.append(
                f"the certificate was made with {', '.join(then)}, and '{route.model}' is now {now}; "
                "name the dated model in the policy, or record a new run and sweep again"
            )
    return caveats


def _limit_mattered(case: Case, walk: Walk) -> bool:
    """Whether the walk might have gone otherwise under the policy's token limits than under the caller's."""
    policy = walk.policy
    if any(isinstance(error, TooLong) for error in walk.errors.values()):
        return True
    for route, answered in case.answered.items():
        own, answer = policy.generation_of(policy.route(route)).max_tokens, answered.generation
        is_long = answer.finish_reason == "length" or answer.usage.output_tokens > (own or math.inf)
        if is_long and own != case.query.settings.max_tokens:
            return True
    return False
