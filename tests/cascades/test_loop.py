"""The route loop on scripted signals and answers."""

from pathlib import Path

import pytest

from kenroute.cascades.needs import Draft, Reading, fixed
from kenroute.cascades.plan import Plan
from kenroute.errors import InputError, RemoteError, SignalError, TooLong, Unsupported
from kenroute.evaluation.search.replay import walked
from kenroute.policies.loading import parse_policy
from kenroute.records import ToolCall
from kenroute.signals.signal import Key

GLU = {"glu": {"at_least": -0.1}}
ROUTES = [
    {"name": "direct", "model": "s", "when": {"internal_confidence": {"at_least": 0.5}}, "verify": GLU},
    {"name": "grounded", "model": "s", "retriever": "d", "when": {"retrieval_score": {"at_least": 0.5}}, "verify": GLU},
    {"name": "strong", "model": "l", "verify": GLU},
]


class Script:
    """`row` is a dict of signal values, drafts (by route) and refusals ("no <route>")."""

    def __init__(self):
        self.calls, self.row = [], {}

    def admit(self, route):
        return self.row.get(f"no {route}")

    def read(self, keys):
        self.calls.append(sorted(map(str, keys)))
        return {
            key: Reading(self.row.get(str(key), 0.0), spent=fixed({} if key.scope else {"prompt": 1})) for key in keys
        }

    def answer(self, route):
        self.calls.append(route)
        work = {"prompt": 1, route: 10} if route == "direct" else {route: 100}
        return self.row.get(route, Draft(f"by {route}", spent=fixed(work)))


class Profile:
    def inputs(self, key):
        return (Key("first_token_entropy"),)

    def predict(self, key, values):
        if key.name == "expected_cost":
            return {"direct": 0.2, "grounded": 0.6, "strong": 1.0}[key.scope]
        return {"direct": 0.3, "grounded": 0.5, "strong": 0.6}[key.scope]

    def caveats(self, key, values):
        return ()


def walk(row, routes=ROUTES, script=None, gate=None, **options):
    data = {"models": {"s": {"hf": "a/s"}, "l": {"hf": "a/l"}}, "retrievers": {"d": {}}, "routes": routes}
    policy = parse_policy(data | {"gate": gate or {}}, Path("."), needs_profile=False)
    script = script or Script()
    script.row = row
    return walked(Plan(policy, Profile()), script, **options)


def outcomes(done):
    return [step.outcome for step in done.steps]


def test_an_accepted_first_route_reads_nothing_more_and_pays_for_the_prompt_once():
    script = Script()
    done = walk({"internal_confidence": 0.5}, script=script)
    assert (done.route.name, done.verified, done.cost) == ("direct", True, 11)
    assert script.calls == [
        ["internal_confidence", "p_yes", "p_yes_mean"],
        "direct",
        ["glu@direct"],
    ]


def test_each_step_says_why_and_rejected_drafts_are_paid_for():
    done = walk({"internal_confidence": 0.9, "glu@direct": -0.5, "retrieval_score@d": 0.21, "glu@strong": -0.05})
    assert [(s.outcome, s.reason) for s in done.steps[:2]] == [
        ("rejected", "glu -0.5 is below -0.1"),
        ("skipped", "retrieval_score 0.21 is below 0.5"),
    ]
    assert done.steps[0].signals == {"internal_confidence": 0.9, "glu": -0.5}
    assert (done.draft.text, done.signals["glu"], done.cost) == ("by strong", -0.05, 111)


def test_rejecting_the_last_route_is_an_abstention_not_an_error():
    done = walk({"glu@strong": -1.0})
    assert (done.route, done.draft, done.error, outcomes(done)) == (
        None,
        None,
        None,
        ["skipped", "skipped", "rejected"],
    )
    assert "glu" not in done.signals


@pytest.mark.parametrize("retryable", [True, False])
def test_an_outage_is_an_error_that_says_whether_to_retry(retryable):
    done = walk(
        {"internal_confidence": 1.0, "glu@direct": -1.0, "strong": Draft(error=RemoteError("x", retryable=retryable))}
    )
    assert isinstance(done.error, RemoteError) and done.error.retryable == retryable
    assert ("may help" if retryable else "will not help") in str(done.error)


def test_a_signal_that_cannot_be_computed_never_passes():
    done = walk({"internal_confidence": SignalError("broken")})
    assert outcomes(done) == ["failed", "skipped", "accepted"] and "broken" in done.steps[0].reason
    assert isinstance(walk({"glu@strong": SignalError("broken")}).error, SignalError)


def test_a_query_that_no_route_can_take_is_bad_input():
    row = {"no direct": TooLong("long"), "no grounded": Unsupported("no docs")}
    assert walk(row).route.name == "strong"
    error = walk(row | {"no strong": TooLong("long")}).error
    assert isinstance(error, TooLong) and isinstance(error, InputError)


def test_empty_text_never_verifies_and_a_local_tool_call_is_verified():
    assert outcomes(walk({"strong": Draft(" \n")}))[-1] == "rejected"
    call = Draft(tool_calls=(ToolCall("1", "f", "{}"),))
    assert outcomes(walk({"strong": call, "glu@strong": -9.0}))[-1] == "rejected"
    assert walk({"strong": call}).verified is True


def test_no_route_follows_text_that_has_reached_the_caller():
    done = walk({"internal_confidence": 1.0, "direct": Draft(error=RemoteError("cut"), released=True)})
    assert outcomes(done) == ["failed"] and str(done.error) == "cut"


@pytest.mark.parametrize(
    ("glu", "proxy", "read", "passes"), [(-0.01, -9, 0, 1), (-0.1, -0.2, 1, 1), (-0.1, -9, 1, 0), (-0.5, 0, 0, 0)]
)
def test_a_dear_signal_is_read_only_in_the_doubtful_band(glu, proxy, read, passes):
    band = [{"glu": {"at_least": -0.05}}, {"proxy_logprob": {"at_least": -1}, "glu": {"at_least": -0.2}}]
    script, routes = Script(), [{"name": "r", "model": "s", "verify": {"any": band}}]
    done = walk({"glu@r": glu, "proxy_logprob@r": float(proxy)}, routes=routes, script=script)
    assert (script.calls.count(["proxy_logprob@r"]), done.route is not None) == (read, passes)


def test_the_gate_signals_of_all_routes_are_one_read():
    routes = [ROUTES[0], {"name": "strong", "model": "l", "when": {"first_token_entropy": {"below": 3}}}]
    script = Script()
    assert walk({}, routes=routes, script=script, decide_only=True).route.name == "strong"
    assert script.calls == [["first_token_entropy", "internal_confidence", "p_yes", "p_yes_mean"]]


BEST_BUY = [{**route, "when": {"advantage": {"at_least": 0}}, "verify": {}} for route in ROUTES]


@pytest.mark.parametrize(("weight", "route"), [(0.0, "strong"), (0.3, "grounded"), (0.6, "direct"), (2.0, None)])
def test_advantage_takes_the_best_buy_or_declines_unpaid(weight, route):
    done = walk({}, routes=BEST_BUY, gate={"cost_weight": weight})
    assert (done.route and done.route.name) == route
    assert route or done.cost == 1


def test_advantage_leaves_out_a_route_that_cannot_take_the_query():
    done = walk({"no strong": Unsupported("image")}, routes=BEST_BUY, gate={"cost_weight": 0.1})
    assert done.route.name == "grounded" and done.signals["advantage"] == pytest.approx(0.44)


@pytest.mark.parametrize(("glu", "verified"), [(-0.01, True), (-0.07, False), (-0.5, None)])
def test_an_answer_between_the_two_checks_is_served_unverified(glu, verified):
    route = {"name": "direct", "model": "s", "verify": GLU, "verified_if": {"glu": {"at_least": -0.05}}}
    done = walk({"glu@direct": glu}, routes=[route])
    assert (done.verified, done.draft is not None) == (verified, verified is not None)


def test_a_route_can_make_its_rejection_final_but_not_its_skipping():
    routes = [{**ROUTES[0], "if_rejected": "abstain"}, ROUTES[2]]
    rejected, skipped = (walk(row, routes) for row in ({"internal_confidence": 1.0, "glu@direct": -1.0}, {}))
    assert (outcomes(rejected), rejected.route, rejected.error) == (["rejected"], None, None)
    assert outcomes(skipped) == ["skipped", "accepted"]


DOWN = Draft(error=RemoteError("down"))


@pytest.mark.parametrize(
    ("down", "steps"),
    [
        (["strong"], "direct skipped, grounded skipped, strong failed, direct skipped, grounded accepted"),
        (["strong", "grounded"], "strong failed, direct skipped, grounded failed, direct accepted"),
    ],
)
def test_a_failed_route_falls_back_to_the_next_best_that_was_passed_over(down, steps):
    done = walk(dict.fromkeys(down, DOWN), routes=BEST_BUY)
    assert ", ".join(f"{step.route} {step.outcome}" for step in done.steps).endswith(steps)
    assert isinstance(walk(dict.fromkeys(["direct", "grounded", "strong"], DOWN), routes=BEST_BUY).error, RemoteError)


def test_a_route_that_its_own_threshold_skipped_is_no_fallback():
    assert isinstance(walk({"strong": DOWN}).error, RemoteError)


def test_where_abstaining_is_no_rival_a_hopeless_query_takes_the_best_buy():
    routes = [*BEST_BUY[:2], {"name": "strong", "model": "l"}]
    assert walk({}, routes=routes, gate={"cost_weight": 2}).route.name == "strong"
    assert walk({}, routes=routes, gate={"cost_weight": 2, "may_abstain": False}).route.name == "direct"
