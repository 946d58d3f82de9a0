"""What a caller's own settings do to a certificate and to the warnings, and requests that are pinned to a route."""

import json

import pytest

from benchmarks.support.upstream import Fail, Say, Upstream
from kenroute import InputError, Router
from kenroute.policies.certificate import Certificate
from kenroute.policies.loading import load_policy
from kenroute.signals.profile import Profile
from tests.support.tiers import write_policy

WHOLE, CUT, LONG = Say("Stoker"), Say("Sto", finish="length"), Say("Stoker", usage=(10, 300))


@pytest.fixture
def certified(tmp_path):
    with Upstream() as small, Upstream("Bram Stoker") as large:
        profile = Profile({}, {}, {})
        profile.save(tmp_path / "p.profile")
        tiers = {"small": {"url": small.url, "retries": 0, "context_tokens": 2000}, "large": large.url}
        operations = {"log": "log.jsonl", "audit": {"share": 0}}
        keys = {"gate": {"profile": "p.profile"}, "generation": {"max_tokens": 256}, "operations": operations}
        path = write_policy(tmp_path, tiers, ["small"], **keys)
        claim = Certificate(max_error=0.1, delta=0.1, grader="contains", rows=50, answered=40, wrong=0)
        seal = claim.seal_for(load_policy(path).hash, profile.fingerprint)
        path.write_text(json.dumps(json.loads(path.read_text()) | {"certificate": claim.model_dump() | {"seal": seal}}))
        with Router(path) as router:
            yield router, small


@pytest.mark.parametrize(
    ("draft", "settings", "warning"),
    [
        (WHOLE, {"max_tokens": 10}, None),
        (WHOLE, {"max_tokens": 1000}, None),
        (CUT, {"max_tokens": 256}, None),  # the policy's own limit
        (CUT, {"max_tokens": 5}, "length limit"),
        (Say("Sto", finish="length", logprob=-3), {"max_tokens": 5}, "length limit"),  # cut, then rejected
        (LONG, {"max_tokens": 1000}, "length limit"),  # the policy would have cut it
        (WHOLE, {"max_tokens": 5000}, None),  # it is lowered to what the first route has room for
        (WHOLE, {"extra_body": {"user": "u", "store": True}}, None),
        (WHOLE, {"extra_body": {"top_k": 5}}, "other request fields"),
        (WHOLE, {"reasoning_effort": "none"}, "reasoning effort"),
        (Fail(500), {}, "route 'small' was out of service"),
    ],
)
def test_a_certificate_holds_unless_the_request_or_an_outage_changed_the_answer(certified, draft, settings, warning):
    router, small = certified
    small.steps = [draft]
    result = router.ask("Who wrote Dracula?", **settings)
    assert (result.certificate is None) == (warning is not None)
    assert warning is None or warning in str(result.warnings)


def test_a_pinned_route_answers_unchecked_and_is_logged(certified, tmp_path):
    router, small = certified
    small.steps = [Say("A wrong draft", logprob=-3)]
    result = router.ask("Who wrote Dracula?", route="small")
    assert (result.answer, result.verified, result.certificate) == ("A wrong draft", None, None)
    assert "".join(router.stream("Who wrote Dracula?", route="large")) == "Bram Stoker" and small.count == 1
    assert router.ask("Who wrote Dracula?").policy_hash == result.policy_hash
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [line.get("pinned") for line in lines] == [True, True, None]
    with pytest.raises(InputError, match="did you mean 'large'"):
        router.ask("Who wrote Dracula?", route="larg")


def test_a_local_model_names_the_fields_that_it_does_not_use(tiny, write_policy):
    policy = write_policy(models={"small": {"hf": tiny()}}, routes=[{"name": "direct", "model": "small"}])
    result = Router(policy).ask("Hi", max_tokens=1, reasoning_effort="low", extra_body={"top_k": 5, "user": "u"})
    assert any(warning.endswith("does not use top_k, reasoning_effort") for warning in result.warnings)
