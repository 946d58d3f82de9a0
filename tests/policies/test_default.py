"""The default policy's routes, on scripted signals."""

import pytest

from kenroute.cascades.needs import Draft, Reading
from kenroute.cascades.plan import Plan
from kenroute.default.building import default_policy
from kenroute.errors import NoMemory, Unsupported
from kenroute.evaluation.search.replay import walked
from kenroute.policies.loading import load_policy, presets
from kenroute.policies.schema import Caveat
from kenroute.records import Passage, ToolCall
from kenroute.router.binding import bind_profile
from kenroute.signals.signal import Key

ALONE = load_policy("default")
ESCALATING = default_policy(escalate_to=["strong@http://127.0.0.1:1/v1"])
UNVERIFIED, FROM_MEMORY = Caveat().endings["unverified"], Caveat().endings["from_memory"]


class Script:
    """Stands for the models and the profile. A row gives the values of signals; any other is 0."""

    def __init__(self, policy, row):
        self.policy, self.row = policy, row

    def admit(self, route):
        return (
            Unsupported("no documents") if self.policy.route(route).retriever and "coverage" not in self.row else None
        )

    def read(self, keys):
        return {key: Reading(self.predict(key, {})) for key in keys}

    def answer(self, route):
        if "short of memory" in self.row and self.policy.model_of(route) == "small":
            return Draft(error=NoMemory("it needs 3.4 GB"))
        sources = (Passage("read"),) if "passage_support" in self.policy.route(route).signal_names else ()
        return Draft(self.row.get("text", "said"), tool_calls=self.row.get("calls", ()), sources=sources)

    def inputs(self, key):
        return (Key("prompt_state"),)

    def predict(self, key, values):
        return float(self.row.get(key.name, 0))

    def caveats(self, key, values):
        return ()


def taken(policy, row):
    script = Script(policy, row)
    walk = walked(Plan(policy, script), script)
    assert walk.error is None
    return walk.route and walk.route.name, walk.verified, walk.caveat


FACT = {"factual": 1, "claims": 1, "confidence": 1}
SURE, LIKELY = FACT | {"answer_confidence": 1}, FACT | {"answer_confidence": 0.6}
COVERED, PASTED, SUPPORTED = {"coverage": 1}, {"pasted_passages": 2}, {"passage_support": 1}
UNKNOWN_CODE = {"coverage": -1, "retrieval_score": 0.8}
CALL = {"structured": 1, "calls": (ToolCall("1", "look", "{}"),)}
ABSTAINS = (None, None, "")


@pytest.mark.parametrize(
    ("row", "alone", "escalating"),
    [
        ({}, ("open", None, ""), "open"),
        ({"claims": 1}, ("open", None, UNVERIFIED), "large"),
        (SURE, ("fact", True, ""), "fact"),
        (LIKELY, ("fact", False, UNVERIFIED), "large"),
        (FACT, ABSTAINS, "large"),
        (SURE | {"confidence": 0}, ABSTAINS, "large"),
        (SURE | {"answer_tokens": 60}, ("fact", False, UNVERIFIED), "large"),
        (SURE | {"time_sensitive": 0.5}, ("fact", False, UNVERIFIED), "large"),
        (SURE | {"time_sensitive": 1}, ABSTAINS, "large"),
        (SURE | {"time_sensitive": 1} | COVERED | SUPPORTED, ("grounded", True, ""), "grounded"),
        (COVERED | SURE, ("fact", True, FROM_MEMORY), "fact"),
        (COVERED | LIKELY, ABSTAINS, "grounded-large"),
        (COVERED, ("grounded", False, UNVERIFIED), "grounded-large"),
        (SURE | {"coverage": -1}, ("fact", True, ""), "fact"),
        (UNKNOWN_CODE | SURE, ABSTAINS, None),
        (UNKNOWN_CODE, ("open", None, ""), "open"),  # a request to write, which may name any code
        (PASTED | FACT | SUPPORTED, ("pasted", True, ""), "pasted"),
        (PASTED | LIKELY, ABSTAINS, "pasted-large"),
        (PASTED | SURE | {"passage_overlap": 1}, ABSTAINS, "pasted-large"),  # it copied the wrong thing
        (PASTED, ("open", None, ""), "open"),  # a text to rewrite
        ({"tool_results": 1, "structured": 1} | SUPPORTED, ("pasted", True, ""), "pasted"),
        ({"tool_results": 1, "structured": 1, "min_logprob": -3}, ("pasted", False, UNVERIFIED), "pasted-large"),
        (FACT | CALL, ("structured", None, ""), "structured"),
        (FACT | CALL | {"min_logprob": -3}, ("structured", None, ""), "large"),
        (FACT | {"structured": 1, "text": '{"a": 1}'}, ("structured", None, ""), "structured"),
        (FACT | {"structured": 1}, ("structured", None, UNVERIFIED), "structured"),
    ],
)
def test_the_check_suits_the_request(row, alone, escalating):
    assert taken(ALONE, row) == alone
    route, _, caveat = taken(ESCALATING, row)
    assert route == escalating and not ("large" in str(route) and caveat)


def test_a_local_model_that_does_not_fit_gives_way():
    assert taken(ESCALATING, SURE | {"short of memory": 1})[0] == "large"


@pytest.mark.parametrize("policy", [ALONE, ESCALATING])
def test_the_profile_was_fitted_for_the_policy_as_it_stands(policy):
    profile = bind_profile(policy, None)
    plan = Plan(policy, profile)
    assert profile._standing == () and Key("internal_confidence") in plan.gate and Key("glu", "fact") in plan.keys


@pytest.mark.parametrize("name", sorted(set(presets()) - {"default", "documents-only"}))
def test_a_ready_policy_whose_check_is_under_nine_in_ten_verifies_nothing(name):
    policy = load_policy(name)
    assert not any(route.can_verify for route in policy.routes)
    assert policy.caveat or not any(route.verify for route in policy.routes)
