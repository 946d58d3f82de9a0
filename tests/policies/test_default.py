"""The default policy's routes, on scripted signals."""

import pytest

from kenroute.cascades.needs import Draft, Reading
from kenroute.cascades.plan import Plan
from kenroute.errors import NoMemory, Unsupported
from kenroute.evaluation.search.replay import walked
from kenroute.policies.loading import load_policy
from kenroute.router.binding import bind_profile
from kenroute.signals.signal import Key

POLICY = load_policy("default")
NO_ROOM = NoMemory("model 'large' needs 6.8 GB to load and 3.0 GB is free")


class Script:
    """Stands for the models and the profile. A row gives the values of signals; any other is 0."""

    def __init__(self, row):
        self.row = row

    def admit(self, route):
        return Unsupported("no documents") if POLICY.route(route).retriever and "coverage" not in self.row else None

    def read(self, keys):
        return {key: Reading(self.predict(key, {})) for key in keys}

    def answer(self, route):
        is_left_out = "short of memory" in self.row and POLICY.route(route).model == "large"
        return Draft(error=NO_ROOM) if is_left_out else Draft(f"by {route}")

    def inputs(self, key):
        return (Key("query_state"),)

    def predict(self, key, values):
        return float(self.row.get(str(key), self.row.get(key.name, 0)))

    def caveats(self, key, values):
        return ()


FACT, COVERED, SHORT = {"factual": 1}, {"coverage": 1}, {"short of memory": 1}
UNKNOWN_CODE = {"coverage": -1, "retrieval_score": 0.8}


@pytest.mark.parametrize(
    ("row", "route", "verified"),
    [
        ({}, "open", None),
        (FACT | {"structured": 1}, "open", None),
        (FACT | {"confidence": 1, "answer_confidence": 1}, "easy-fact", True),
        (FACT | {"confidence": 1, "answer_confidence@fact": 1}, "fact", True),
        (FACT | {"answer_confidence": 0.55}, "fact", False),
        (FACT, None, None),
        (COVERED | FACT | {"passage_support": 1}, "grounded", True),
        (COVERED | FACT | {"answer_confidence": 1, "confidence": 1}, None, None),
        (COVERED, "grounded", False),
        (FACT | {"coverage": -1, "answer_confidence": 1}, "fact", True),
        (UNKNOWN_CODE | {"factual": 0.2, "passage_support": 1}, None, None),
        (UNKNOWN_CODE, "open", None),  # a request to write, which may name any code
        (UNKNOWN_CODE | FACT | {"structured": 1}, "open", None),
        (SHORT, "open-small", None),
        (SHORT | FACT, None, None),
        (SHORT | COVERED | {"passage_support": 1}, "grounded-small", True),
    ],
)
def test_the_check_suits_the_request(row, route, verified):
    script = Script(row)
    walk = walked(Plan(POLICY, script), script)
    assert (walk.route and walk.route.name, walk.verified, walk.error) == (route, verified, None)
    assert set(walk.warnings) == ({str(NO_ROOM)} if "short of memory" in row else set())


def test_the_profile_was_fitted_for_the_policy_as_it_stands():
    profile = bind_profile(POLICY, None)
    plan = Plan(POLICY, profile)
    assert profile._standing == () and len(plan.gate) > 1
