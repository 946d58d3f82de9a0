import pytest

from benchmarks.support.upstream import Fail, Say, Upstream
from kenroute.policies.loading import presets
from tests.support.commands import kenroute
from tests.support.tiers import write_policy as remote_policy


def test_json_holds_the_documented_keys_and_abstaining_exits_0(tmp_path):
    with Upstream(Say("Bram Stoker"), Say("Unsure", logprob=-3)) as tier:
        policy = remote_policy(tmp_path, {"only": tier.url}, verified=["only"])
        (answered,), abstained = (
            kenroute("ask", "Who?", "--policy", policy, "--json").rows,
            kenroute("ask", "Who?", "--policy", policy),
        )
    assert {"answer", "action", "route", "verified", "signals", "steps", "sources", "warnings", "cost"} <= set(answered)
    assert (answered["answer"], answered["verified"], answered["cost"]["unit"]) == ("Bram Stoker", True, "usd")
    assert (abstained.code, abstained.out) == (
        0,
        "I don't know.\n",
    ) and "mean_logprob -3 is below -0.5" in abstained.err


@pytest.mark.parametrize(("last", "code"), [("three", 2), ("down", 1)])
def test_a_bad_row_fails_in_its_place_and_the_status_says_so(tmp_path, last, code):
    questions = tmp_path / "q.jsonl"
    questions.write_text(f'{{"question": "one"}}\n{{"question": " "}}\n{{"question": "{last}"}}\n')
    with Upstream(lambda request: Fail(401) if request.question == "down" else request.question.upper()) as tier:
        done = kenroute("ask", "--input", questions, "--policy", remote_policy(tmp_path, {"only": tier.url}), "--json")
    assert [row.get("answer", "error" in row) for row in done.rows] == ["ONE", True, "THREE" if code == 2 else True]
    assert done.code == code and "rows failed" in done.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["ask"], "give one question"),
        (["ask", " "], "the query is empty"),
        (["ask", "Who?", "--policy", "absent.yaml"], "kenroute init"),
        (["ask", "--input", "absent.jsonl"], "absent.jsonl"),
        (["ask", "Who?", "--docs", "absent"], "absent"),
        (["init", "cascde"], "did you mean 'cascade'"),
    ],
)
def test_bad_input_exits_2_with_one_message(arguments, words):
    done = kenroute(*arguments)
    assert (done.code, done.out) == (2, "") and words in done.err and len(done.err.splitlines()) == 1


@pytest.mark.parametrize("preset", presets())
def test_init_writes_a_policy_that_checks_and_never_overwrites(tmp_path, preset):
    out = tmp_path / "mine" / "policy.yaml"
    assert kenroute("init", preset, "--out", out).code == 0 and out.read_text().startswith("#")
    assert "is valid" in kenroute("check", out).out
    out.write_text("my edits")
    assert kenroute("init", preset, "--out", out).code == 2 and out.read_text() == "my edits"


def test_decide_draws_the_map(tiny, write_policy, tmp_path):
    policy = write_policy(models={"m": {"hf": tiny()}}, routes=[{"name": "direct", "model": "m"}])
    done = kenroute("decide", r"Is $\bad{$ drawn as text?", "--policy", policy, "--plot", tmp_path / "map.png")
    assert done.out.startswith("answer (route direct)") and (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
