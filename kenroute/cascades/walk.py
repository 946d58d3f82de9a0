"""The route loop. It does no I/O: it yields what it needs next, and a driver supplies it."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kenroute.cascades.needs import Admit, Answer, Consult, Draft, Finish, Need, Read, Reading
from kenroute.cascades.plan import ADVANTAGES, ASSESSMENT, Plan, score_keys
from kenroute.cascades.staying import Stay, is_false_thrift
from kenroute.errors import Cancelled, DeadlineError, KenrouteError, NoMemory, RemoteError, TooLong, Unsupported
from kenroute.policies.conditions import Condition
from kenroute.policies.schema import Route
from kenroute.records import Outcome, Step, T, Usage, is_json
from kenroute.signals.registry import is_calibrated
from kenroute.signals.signal import Key, Value

Needing = Generator[Need, Any, T]


@dataclass(frozen=True)
class Miss:
    """A condition that did not hold, with the error if a signal could not be computed."""

    reason: str
    error: KenrouteError | None = None


class Walk:
    """One query's way down the routes. Run `go` to its end, then read the attributes."""

    def __init__(self, plan: Plan, stay: Stay | None = None) -> None:
        self.plan, self.policy, self._stay = plan, plan.policy, stay
        self.route: Route | None = None  # the route that was taken; None on abstention or error
        self.draft: Draft | None = None
        self.verified: bool | None = None
        self.caveat = ""  # to add to the answer
        self.checked_tokens: int | None = None
        self.error: KenrouteError | None = None
        self.steps: list[Step] = []
        self.errors: dict[str, KenrouteError] = {}  # by route, for those that an error made the walk pass over
        self.work: dict[str, float] = {}
        self.usage = Usage()
        self.warnings: list[str] = []
        self.caveats: list[str] = []  # from the profile; any of them voids a certificate
        self.predicted: dict[Key, float] = {}  # what the profile gave
        self._values: dict[Key, Value | KenrouteError] = {}
        self._refusals: dict[str, Unsupported | None] = {}
        self.drafts: dict[str, Draft] = {}  # by route, second opinions too
        self._cut: tuple[Route, Draft] | None = None  # an unchecked answer that gave way only for being cut
        self._spent_routes: set[str] = set()  # those that have had their turn, and so are nobody's rival
        self._wary_of: set[str] = set()  # the models that may now give only a verified answer
        self._is_judged = False  # whether a condition, and no error, has decided against answering
        self._seen: dict[str, float] = {}  # the signals of the step under way

    @property
    def cost(self) -> float:
        return sum(self.work.values())

    @property
    def signals(self) -> dict[str, float]:
        """The query's signals, and those of the route that was taken."""
        of_query = {
            key.name: value
            for key, value in self._values.items()
            if isinstance(value, float)
            and (key in self.plan.named or key in ASSESSMENT)
            and (key.scope is None or key.name in ("retrieval_score", "coverage"))
        }
        return of_query | (dict(self.steps[-1].signals) if self.route else {})

    def go(self, *, decide_only: bool = False) -> Needing[None]:
        waiting = list(self.policy.routes)
        outscored: list[Route] = []  # passed over for a later route, which may yet fail
        while waiting:
            route, self._seen = waiting.pop(0), {}
            if route.abstain:
                if (yield from self._abstains(route)):
                    break
            elif (yield from self._stays_elsewhere(route)):
                outscored.append(route)
                continue
            elif (yield from self._try(route, decide_only)):
                self.route = route
                yield from self._add_caveat(route)
                return
            if self.error:
                return
            if route.if_rejected == "abstain" and self.steps[-1].outcome == "rejected":
                break
            if route.if_rejected == "verified" and self.steps[-1].outcome == "rejected":
                self._wary_of.add(route.model)
            if "advantage" in self._seen and self.steps[-1].outcome == "skipped" and route.name not in self.errors:
                outscored.append(route)
                continue
            self._spent_routes.add(route.name)
            asked = [self.drafts.get(one.name) for one in (route, *self.policy.opinions(route))]
            if any(draft and draft.error for draft in asked):
                waiting, outscored = outscored + waiting, []
                self._values = {key: value for key, value in self._values.items() if key.name != "advantage"}
        self.error = self._why_not_abstain()
        if self.error and self._cut:
            self.error, self._seen = None, {}
            self.route, draft = self._cut
            self._serve(self.route, draft, "it was cut off, but no later route gave an answer")

    def _add_caveat(self, route: Route) -> Needing[None]:
        spec, draft = self.policy.caveat, self.draft
        if not (spec and draft and self.policy.in_process(route.model)) or draft.tool_calls or is_json(draft.text):
            return
        if self.verified:
            is_from_memory = route.model in self._wary_of and not draft.sources
            self.caveat = spec.endings["from_memory"] if is_from_memory else ""
        elif self.verified is False or not (yield from self._test(spec.when, route)):
            self.caveat = spec.endings["unverified"]

    def _abstains(self, route: Route) -> Needing[bool]:
        miss = yield from self._test(route.when, route)
        if miss:
            return self._pass_over(route, "skipped", miss)
        self._is_judged = True
        return self._accept(route, "`when` holds, and this route abstains")

    def _stays_elsewhere(self, route: Route) -> Needing[bool]:
        stay = self._stay
        if not stay or stay.holder in self._spent_routes:
            return False
        holder = next((one for one in self.plan.holders(route) if one.name == stay.holder), None)
        if not holder:
            return False
        own, held = ((self.plan.rates[one.name], stay.warm.get(one.name, 0.0)) for one in (route, holder))
        is_dearer = is_false_thrift(own, held, stay.size, stay.output_tokens)
        if not is_dearer or (yield from self._admit(holder)):
            return False
        reason = f"route {holder.name} has this conversation in its cache, and so costs less"
        self.steps.append(Step(route.name, "skipped", reason, {}))
        return True

    def _try(self, route: Route, decide_only: bool) -> Needing[bool]:
        if route.model in self._wary_of and not route.can_verify:
            return self._pass_over(route, "skipped", Miss("only a verified answer may follow, and it has no check"))
        if refusal := (yield from self._admit(route)):
            return self._pass_over(route, "skipped", Miss(str(refusal), refusal))
        if miss := (yield from self._test(route.when, route)):
            return self._pass_over(route, "skipped", miss)
        if decide_only:
            return self._accept(route, "`when` holds" if route.when else "it has no `when`")

        draft = yield from self._answer(route)
        if draft.is_only_cut and (draft.released or self.policy.is_final(route)):
            draft = replace(draft, broken=None)
        elif draft.is_only_cut and not route.verify:
            self._cut = route, draft
        doubt = None
        if draft.checked:
            miss = yield from self._verify(route, draft)
            if not miss:  # while the signals are still those of the start
                doubt = yield from self._doubt(route)
                miss = doubt if route.model in self._wary_of else None
            draft = yield Finish(route.name, keep=miss is None)
            self._book(route.name, draft)
        if miss:
            return self._pass_over(route, "rejected", miss)
        if draft.error:
            if draft.released:
                self.error = draft.error
            return self._pass_over(route, "skipped", Miss(str(draft.error), draft.error))

        if draft.fault:
            return self._take_broken(route, draft, draft.fault)
        if (draft.tool_calls and not self.plan.verifies_calls(route)) or (draft.is_opaque and not draft.text.strip()):
            return self._serve(route, draft, "it calls a tool")
        if not (route.verify or route.verified_if):
            return self._serve(route, draft, "it has no `verify`")

        if draft.checked:
            self.checked_tokens = draft.checked[1]
            reason = f"`verify` holds on the first {self.checked_tokens} tokens"
        elif miss := (yield from self._verify(route, draft)):
            return self._pass_over(route, "rejected", miss)
        else:
            self.checked_tokens = draft.usage.output_tokens - draft.usage.reasoning_tokens
            reason = "`verify` holds" if route.verify else "`verified_if` holds"
            doubt = yield from self._doubt(route)
            if doubt and route.model in self._wary_of:
                self.checked_tokens = None
                return self._pass_over(route, "rejected", doubt)
        self.verified = doubt is None
        if doubt and doubt.error:
            self.warnings.append(doubt.reason)
        return self._serve(route, draft, f"served unverified: {doubt.reason}" if doubt else reason)

    def _doubt(self, route: Route) -> Needing[Miss | None]:
        if route.never_verified:
            return Miss("`verify` holds, but this route is `never_verified`")
        return (yield from self._test(route.verified_if, route))

    def _take_broken(self, route: Route, draft: Draft, fault: str) -> bool:
        """With nowhere to escalate, the caller gets what the model itself would have given."""
        is_cut_call = draft.tool_calls and draft.finish_reason == "length"
        if not (draft.released or (self.policy.is_final(route) and (is_cut_call or not route.verify))):
            return self._pass_over(route, "rejected", Miss(fault))
        self.warnings.append(fault if fault.startswith("the ") else f"the answer is not as asked: {fault}")
        return self._serve(route, draft, f"no route follows, though {fault}")

    def _serve(self, route: Route, draft: Draft, reason: str) -> bool:
        self.draft = draft
        self.warnings += draft.warnings
        return self._accept(route, reason)

    def _answer(self, route: Route) -> Needing[Draft]:
        """A route is asked once a query, be it for its own turn or for a second opinion."""
        opinions = [opinion.name for opinion in self.policy.opinions(route)]
        if route.name not in self.drafts and not opinions:
            draft: Draft = yield Answer(route.name)
            if draft.checked:  # only its start, which `Finish` will replace
                return draft
            self._book(route.name, draft)
        is_down = route.name in self.drafts and self.drafts[route.name].error
        if not is_down and (missing := tuple(name for name in (route.name, *opinions) if name not in self.drafts)):
            for name, draft in zip(missing, (yield Consult(missing)), strict=True):
                self._book(name, draft)
        for name in opinions:
            if not is_down and (error := self.drafts[name].error):
                self._values[Key("agreement", route.name)] = error
        return self.drafts[route.name]

    def _book(self, route: str, draft: Draft) -> None:
        self.drafts[route] = draft
        self.work |= draft.work
        self.usage += draft.usage

    def _verify(self, route: Route, draft: Draft) -> Needing[Miss | None]:
        if draft.fault:
            return Miss(draft.fault)
        yield from self._fetch(self.plan.captured(route.name))
        for key in self.plan.captured(route.name):
            if key in self.plan.named or key.name == "glu":
                self._report(key)
        miss = yield from self._test(route.verify, route)
        for name in ("agreement", "answer_confidence"):  # what an answer_advantage rests on
            self._report(Key(name, route.name))
        return miss

    def _accept(self, route: Route, reason: str) -> bool:
        self.steps.append(Step(route.name, "accepted", reason, self._seen))
        return True

    def _pass_over(self, route: Route, outcome: Outcome, miss: Miss) -> bool:
        if isinstance(miss.error, NoMemory):
            self.warnings.append(str(miss.error))
        elif miss.error and not isinstance(miss.error, Unsupported):
            outcome = "failed"
        if isinstance(miss.error, Cancelled | DeadlineError):
            self.error = miss.error
        self.steps.append(Step(route.name, outcome, miss.reason, self._seen))
        if miss.error:
            self.errors[route.name] = miss.error
        elif not route.abstain and not (outcome == "skipped" and self._seen.keys() == {"structured"}):
            self._is_judged = True
        return False

    def _why_not_abstain(self) -> KenrouteError | None:
        """Abstaining is for a query that was judged. An outage, or a query that no route can take, is an error.

        A route that was skipped only for the request's form, by `structured`, has judged nothing.
        """
        story = "; ".join(f"{step.route} {step.outcome}: {step.reason}" for step in self.steps)
        failures = [error for error in self.errors.values() if not isinstance(error, Unsupported)]
        if self._is_judged:  # a model that cannot fit is no outage: the other routes are the service
            failures = [error for error in failures if not isinstance(error, NoMemory)]
        is_too_long = any(isinstance(error, TooLong) for error in self.errors.values())
        if is_too_long and failures and all(isinstance(e, RemoteError) and not e.retryable for e in failures):
            return TooLong(f"no route can take this query ({story})")  # a shorter one would be served
        if failures:
            last = next((error for error in reversed(failures) if error.retryable), failures[-1])
            advice = "Retrying may help." if last.retryable else "Retrying will not help."
            message = f"no route gave an answer ({story}). {advice}"
            return type(last)(message, retryable=last.retryable, retry_after=last.retry_after)
        if self.errors and not self._is_judged:
            kind = TooLong if is_too_long else Unsupported
            return kind(f"no route can take this query ({story})")
        return None

    def _admit(self, route: Route) -> Needing[Unsupported | None]:
        if route.name not in self._refusals:
            refusal = yield Admit(route.name)
            for opinion in self.policy.opinions(route):
                refusal = refusal or (yield Admit(opinion.name))
            self._refusals[route.name] = refusal
        return self._refusals[route.name]

    def _test(self, condition: Condition, route: Route) -> Needing[Miss | None]:
        """Stops at the first term that fails, and leaves the terms that need more model calls until last."""
        expensive = [name for name in condition.bounds if self.plan.is_expensive(self.policy.key(name, route))]
        for name in [name for name in condition.bounds if name not in expensive] + ["any"] + expensive:
            if name == "any":
                miss = yield from self._test_any(condition.any or (), route)
            else:
                value = yield from self._value(self.policy.key(name, route))
                if isinstance(value, KenrouteError):
                    return Miss(f"{name} cannot be computed: {value}", value)
                self._seen[name] = float(value)
                complaint = condition.bounds[name].complaint(name, float(value))
                miss = Miss(complaint) if complaint else None
            if miss:
                return miss
        return None

    def _test_any(self, alternatives: Sequence[Condition], route: Route) -> Needing[Miss | None]:
        misses: list[Miss] = []
        for alternative in alternatives:
            miss = yield from self._test(alternative, route)
            if miss is None:
                self.warnings += [v.reason for v in misses if v.error]
                return None
            misses.append(miss)
        if not misses:
            return None
        error = next((v.error for v in misses if v.error), None)
        return Miss("no alternative holds: " + ", and ".join(v.reason for v in misses), error)

    def _report(self, key: Key) -> None:
        value = self._values.get(key)
        if isinstance(value, float):
            self._seen[key.name] = value

    def _fetch(self, keys: Sequence[Key]) -> Needing[None]:
        if missing := tuple(key for key in keys if key not in self._values):
            readings: dict[Key, Reading] = yield Read(missing)
            for key, reading in readings.items():
                self._values[key] = reading.value
                self.work |= reading.work
                self.warnings += reading.warnings

    def _value(self, key: Key) -> Needing[Value | KenrouteError]:
        if key not in self._values:
            if not is_calibrated(key.name):
                yield from self._fetch(self.plan.read_with(key))
            else:
                value = yield from (self._advantage if key.name in ADVANTAGES else self._predict)(key)
                self._values[key] = value
        return self._values[key]

    def _predict(self, key: Key) -> Needing[Value | KenrouteError]:
        values = {}
        for one in self.plan.fitted.inputs(key):
            value = yield from self._value(one)
            if isinstance(value, KenrouteError):
                return value
            values[one] = value
        self.caveats += self.plan.fitted.caveats(key, values)
        self.predicted[key] = float(self.plan.fitted.predict(key, values))
        return self.predicted[key]

    def _advantage(self, key: Key) -> Needing[Value | KenrouteError]:
        """This route's score minus the best score of a later route that can take the query. Abstaining scores 0."""
        gate, scores = self.policy.gate, list[float]()
        for route in self.plan.rivals(key):
            if route.name in self._spent_routes or (yield from self._admit(route)):
                continue
            parts = []
            for one in score_keys(key, route.name):
                value = (yield from self._value(one)) if one else 0.0
                if isinstance(value, KenrouteError):
                    return value
                parts.append(float(value))
            if self._stay and route.name in self._stay.warm and score_keys(key, route.name)[1]:
                parts[1] -= self.plan.saved(route.name, self._stay.size, self._stay.warm[route.name])
            scores.append(parts[0] - gate.cost_weight * parts[1])
            if self.plan.ends_walk(route):
                break
        rivals = [*scores[1:], 0.0] if gate.may_abstain else scores[1:]
        return scores[0] - max(rivals) if rivals else 1.0
