import json

import pytest

from benchmarks.support.agents import chance
from benchmarks.support.upstream import Fail, Say, Upstream
from kenroute import Router
from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation import tune
from kenroute.evaluation.reports import report
from kenroute.grading.judge import parse_preference
from kenroute.models.prices import listed_price
from kenroute.policies.loading import load_policy
from kenroute.records import Usage
from tests.support.commands import kenroute

PRICES = {
    "big": {"input_per_million": 100, "output_per_million": 100},
    "small": {"input_per_million": 5, "output_per_million": 5},
    "judge": {"input_per_million": 1, "output_per_million": 1},
}
ESSAY = " ".join(["There is much to say about this, and here is some of it."] * 4)


@pytest.fixture(autouse=True)
def no_provider(monkeypatch):
    for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """They take longer than all the rest, and the sweep's tests draw them."""
    monkeypatch.setattr(report, "draw", lambda found: {})


def question(n):
    return f"What is twice {n}?"


def number(request):
    return int(request.question.rstrip("?").rpartition(" ")[2])


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def log(tmp_path, rows=32, model="big", answer=lambda n: str(2 * n), **more):
    """A LiteLLM log of one model, at 100 dollars a million tokens."""
    calls = [
        {
            "model": model,
            "messages": [{"role": "user", "content": question(n)}],
            "response": {"choices": [{"message": {"role": "assistant", "content": answer(n)}}]},
            "prompt_tokens": 10 + n % 3,
            "completion_tokens": 5,
            "response_cost": (15 + n % 3) / 1e4,
            **more,
        }
        for n in range(rows)
    ]
    return write(tmp_path / "log.jsonl", calls)


def routes(folder):
    return [route.name for route in load_policy(folder / "policy.yaml").routes]


def graded_rows(tmp_path, models, rows=40):
    """`models` maps a name to whether it is right on a row."""

    def outcomes(n):
        return {
            name: {"correct": right(n), "input_tokens": 10, "output_tokens": 5, "provider": "openai"}
            for name, right in models.items()
        }

    return write(tmp_path / "rows.jsonl", [{"question": question(n), "outcomes": outcomes(n)} for n in range(rows)])


def test_the_estimate_follows_a_candidates_own_answers(tmp_path):
    with Upstream(Say("0", usage=(10, 5000))) as thinker, pytest.raises(KenrouteError, match=r"cost about 0\.7"):
        tune(log(tmp_path), out=tmp_path / "out", models=[f"small@{thinker.url}"], prices=PRICES, budget=0.1)


def test_a_complete_log_needs_no_key_and_the_verdict_names_one_model(tmp_path):
    hard = sorted(range(100), key=chance)
    rows = graded_rows(
        tmp_path, {"gpt-5.5": lambda n: n not in hard[:10], "gpt-5.6-luna": lambda n: n not in hard[:50]}, 100
    )
    done = kenroute("tune", rows, "--out", tmp_path / "out")
    assert done.code == 0 and done.out.startswith("Routing does not pay here: use gpt-5.5 alone")
    dollars = f"${1000 * listed_price('gpt-5.5').of(Usage(10, 5)):.3f}"
    assert f"90.0% accuracy at {dollars} per 1,000" in done.out and "To spend less, gpt-5.6-luna costs" in done.out
    [spec] = load_policy(tmp_path / "out/policy.yaml").models.values()
    assert (spec.url, spec.api_key_env, spec.price) == ("https://api.openai.com/v1", "OPENAI_API_KEY", None)
    assert f"{dollars} → {dollars}" in (tmp_path / "out/report.html").read_text()


def test_the_best_mix_goes_through_a_route_in_the_middle(tmp_path):
    models = {"small": lambda n: n % 10 < 2, "mid": lambda n: n % 10 < 8, "big": lambda n: n % 10 < 9}
    prices = PRICES | {"mid": {"input_per_million": 20, "output_per_million": 20}}
    graded_rows(tmp_path, models)
    write(tmp_path / "gap.jsonl", [{"question": "Only one model was asked.", "outcomes": {"big": True}}])
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier/candidates.yaml").touch()
    (tmp_path / "earlier/mistakes.csv").write_text("question\n" + "Not a log?\n" * 9)
    found = tune(tmp_path, out=tmp_path / "out", prices=prices, max_cost="30%")
    assert found["rows"] == 40
    pick = found["picks"]["target"]
    assert found["one_model"] == "mid" and not found["pays"] and "small" not in pick["random_mix"]["shares"]
    assert pick["random_mix"]["accuracy"]["value"] == pytest.approx(0.8, abs=0.015)
    assert found["changes"]["worse"] == len(found["changes"]["examples"]) == 4
    assert {int(one["question"][-2]) for one in found["changes"]["examples"]} == {8}
    assert any("put the `url` into policy.yaml" in note for note in found["notes"])


def test_only_the_gaps_are_bought_within_the_budget_and_once(tmp_path):
    notes, data = [], log(tmp_path, 200)
    with Upstream(lambda request: Say(str(2 * number(request)), usage=(10, 990))) as server:  # half a cent a call
        options = {"out": tmp_path / "out", "models": ["small"], "url": server.url, "on_note": notes.append}
        options |= {"prices": {"small": PRICES["small"]}, "limit": 32}
        with pytest.raises(KenrouteError, match="budget covers too few rows"):
            tune(data, budget=0, **options)
        assert any("32 by small" in note for note in notes)
        with pytest.raises(KenrouteError, match="nothing was spent"):
            tune(data, confirm=lambda dollars: False, **options)
        assert server.count == 0
        found = tune(data, budget=0.1, **options)
        assert 10 <= found["rows"] == server.count <= 20 and found["spent"] == pytest.approx(server.count * 0.005)
        found = tune(data, budget=1, **options)
        assert len({request.question for request in server.requests}) == server.count == found["rows"] == 32
        assert {request.body["model"] for request in server.requests} == {"small"}
    assert (found["large"], found["measure"], routes(tmp_path / "out")) == ("big", "agreement", ["big"])
    assert any("price of big comes from the log's costs: $100 and $100" in note for note in notes)


def test_a_prompt_that_a_model_always_refuses_costs_only_its_row(tmp_path):
    with Upstream(lambda request: Fail(400) if number(request) == 3 else str(2 * number(request))) as server:
        found = tune(log(tmp_path), out=tmp_path / "out", models=["small"], url=server.url, prices=PRICES, budget=100)
        router = Router(tmp_path / "out/policy.yaml")
        assert router.ask(question(21)).answer == "42"
        router.close()
    assert found["rows"] == 31 and routes(tmp_path / "out") == ["small"]
    assert found["verdict"].startswith(
        "Too few to tell whether routing pays (31 rows, where it takes about 300): use small"
    )


def test_paragraphs_are_refused_before_anything_is_bought(tmp_path):
    with Upstream() as server, pytest.raises(InputError, match="32 of 32 answers of big .* --judge"):
        tune(
            log(tmp_path, answer=lambda n: ESSAY),
            out=tmp_path / "out",
            models=["small"],
            url=server.url,
            prices=PRICES,
            budget=100,
        )
    assert server.count == 0


@pytest.mark.parametrize("is_fair, passing", [(True, 0.75), (False, 0.0)])
def test_the_judge_sees_both_orders_until_it_is_trusted(tmp_path, is_fair, passing):
    def model(request):
        if request.body["model"] == "small":
            return "No idea." if number(request) % 4 == 0 else f"In short: {ESSAY}"
        case = json.loads(request.question.rpartition("\n\n")[0])
        orders.append(case["A"] == ESSAY)
        return "A" if case["B"] == "No idea." or not is_fair else "**B**" if case["A"] == "No idea." else "Tie."

    orders, notes = [], []
    with Upstream(model) as server:
        options = {"models": ["small"], "judge": "judge", "url": server.url, "prices": PRICES, "on_note": notes.append}
        found = tune(log(tmp_path, answer=lambda n: ESSAY), out=tmp_path / "out", budget=100, **options)
    assert len(orders) == (32 + 24 if is_fair else 64) and 24 <= sum(orders) <= 32
    assert found["always"]["small"]["agreement"]["value"] == passing and found["counts_wins"]
    assert any("32 of 32 comparisons" in note for note in notes) != is_fair
    assert list(load_policy(tmp_path / "out/policy.yaml").models) == ["big"]


@pytest.mark.parametrize(
    "text, choice",
    [
        ("A", "A"),
        ("<think>A?</think> b.", "B"),
        ("Reply A leaves out the date.\n\nVerdict: **B**", "B"),
        ("It's a tie.", "tie"),
        ("A is better, as B is wrong.", "A"),
        ("A reply must be polite, and neither is.", None),
        ("A: wrong. B: right.", None),
    ],
)
def test_reading_a_preference(text, choice):
    assert parse_preference(text) == choice


def test_tool_calls_are_asked_for_and_compared(tmp_path):
    tools = [{"type": "function", "function": {"name": "double", "parameters": {"type": "object"}}}]

    def chat(n):
        call = {"id": "1", "type": "function", "function": {"name": "double", "arguments": f'{{"n":{n},"x":0}}'}}
        return [{"role": "user", "content": question(n)}, {"role": "assistant", "tool_calls": [call]}]

    data = write(tmp_path / "train.jsonl", [{"messages": chat(n), "tools": tools} for n in range(40)])
    with Upstream(
        lambda request: Say(None, tool_calls=[("double", {"x": 0, "n": min(number(request), 29)})])
    ) as server:
        found = tune(
            data, out=tmp_path / "out", baseline="big", models=["small"], url=server.url, prices=PRICES, budget=100
        )
    assert server.count == 40 and server.requests[0].body["tools"] == tools
    assert [message["role"] for message in server.requests[0].body["messages"]] == ["user"]
    assert found["always"]["small"]["agreement"]["value"] == 0.75
    assert 35e-4 < found["always"]["big"]["cost"]["value"] < 55e-4  # the file has no counts: the texts and the tool


def test_a_policys_routes_are_the_candidates(tmp_path, write_policy):
    (tmp_path / "golds.csv").write_text("question,answer\n" + "".join(f"{question(n)},{2 * n}\n" for n in range(32)))
    with Upstream(lambda request: f"Twice {number(request)} is not {2 * number(request)} but -1") as server:
        models = {key: {"url": server.url, "name": name} for key, name in (("a", "small"), ("b", "big"))}
        policy = write_policy(version=2, models=models, routes=[{"name": f"by-{k}", "model": k} for k in models])
        found = tune(
            [log(tmp_path), tmp_path / "golds.csv"], out=tmp_path / "out", policy=policy, prices=PRICES, budget=100
        )
    assert (server.count, found["large"], found["grader"]) == (32, "by-b", "number")
    assert [one["accuracy"]["value"] for one in found["always"].values()] == [0, 1]


@pytest.mark.parametrize(
    "options, why",
    [
        ({}, "only big; add models"),
        ({"models": ["small"]}, "small has 32 rows to answer, and its provider is not known"),
        ({"models": ["small@http://127.0.0.1:9/v1"]}, "no price is known for small"),
        ({"models": ["small"], "policy": "default"}, "leave out --model"),
        ({"without": ["bug"]}, "did you mean 'big'"),
        ({"models": ["small"], "min_accuracy": 90}, "did you mean 0.9"),
        ({"models": ["small"], "budget": -1}, "0 or more"),
    ],
)
def test_mistakes_are_named_before_any_call(tmp_path, options, why):
    with pytest.raises(InputError, match=why):
        tune(log(tmp_path), out=tmp_path / "out", **options)


def test_a_route_does_not_inherit_another_models_answers(tmp_path, write_policy):
    outcomes = {"a": {"correct": True, "cost": 1, "model": "old"}, "b": {"correct": True, "cost": 1, "model": "big"}}
    rows = [{"question": question(n), "answer": str(2 * n), "outcomes": outcomes} for n in range(30)]
    notes = []
    with Upstream("no idea") as server:
        models = {"a": {"url": server.url, "name": "small"}, "b": {"url": server.url, "name": "big"}}
        policy = write_policy(models=models, routes=[{"name": key, "model": key} for key in models])
        options = {"policy": policy, "prices": PRICES, "budget": 9, "on_note": notes.append}
        found = tune(write(tmp_path / "rows.jsonl", rows), out=tmp_path / "out", **options)
    assert server.count == 30 and found["always"]["a"]["accuracy"]["value"] == 0
    assert f"a: answers come from {server.url}" in notes


def test_a_policy_of_the_users_own_is_not_replaced(tmp_path):
    (tmp_path / "policy.yaml").write_text("mine")
    with pytest.raises(InputError, match="of your own"):
        tune(log(tmp_path), out=tmp_path, models=["small"])


def test_a_target_out_of_reach_still_gives_a_policy_and_says_so(tmp_path):
    rows = graded_rows(tmp_path, {"big": lambda n: n % 4 > 0, "small": lambda n: n % 4 > 1})
    with pytest.raises(KenrouteError, match="uses big alone and misses the target"):
        tune(rows, out=tmp_path / "out", prices=PRICES, min_accuracy=0.95)
    assert routes(tmp_path / "out") == ["big"]
    assert "The target is not met" in (tmp_path / "out" / "report.html").read_text()


def test_a_route_that_abstains_is_kept_and_is_no_candidate(tmp_path, write_policy):
    rows = graded_rows(tmp_path, {"small": lambda n: n % 2 == 0, "big": lambda n: True})
    models = {name: {"url": "http://127.0.0.1:9/v1", "name": name} for name in ("small", "big")}
    declining = {"name": "too-long", "abstain": True, "when": {"prompt_bytes": {"at_least": 5000}}}
    policy = write_policy(version=2, models=models, routes=[declining, *({"name": n, "model": n} for n in models)])
    found = tune(rows, out=tmp_path / "out", policy=policy, prices=PRICES)
    assert list(found["always"]) == ["small", "big"]
    assert Router(tmp_path / "out" / "policy.yaml").decide("x" * 6000).action == "abstain"


def test_a_log_with_nearly_every_cost_gets_a_verdict_without_prices(tmp_path):
    def row(n):
        outcomes = {"dear": {"correct": True, "cost": 1.0}, "thrifty": {"correct": True, "cost": 0.1 if n else None}}
        return {"question": question(n), "outcomes": outcomes}

    found = tune(write(tmp_path / "tasks.jsonl", map(row, range(60))), out=tmp_path / "tuned", baseline="dear")
    assert found["rows"] == 59 and found["picks"]["target"]["cost_share"]["value"] == pytest.approx(0.1)
