"""What `tune` promises for conversations is what a provider with its own caches bills."""

import json

import numpy as np
import pytest

from benchmarks.support import agents
from benchmarks.support.caching import Hosted, litellm_log, priced, served
from benchmarks.support.reporting import read_jsonl, write_jsonl
from kenroute.errors import InputError
from kenroute.evaluation import record, recording, sweep, tune
from kenroute.evaluation.reports import report
from kenroute.evaluation.runs.columns import tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.search.picking import Picker
from kenroute.evaluation.sources.logs.importing import import_logs
from kenroute.evaluation.sources.questions import rows as question_rows
from kenroute.policies.conditions import Condition
from kenroute.policies.loading import load_policy

PRICES = {"strong": priced(3.0), "cheap": priced(0.6)}


@pytest.fixture(scope="module", autouse=True)
def quickly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "draw", lambda found: {})
        patch.setattr(recording, "_if_embeddable", lambda keys, *_: [k for k in keys if k != recording.EMBEDDING])
        yield


def logged(folder, host, conversations):
    write_jsonl(folder / "log.jsonl", litellm_log(host.fresh(), "strong", conversations))
    before = host.provider.bill
    host.fresh()
    return folder / "log.jsonl", before


def tuning(host, log, **options):
    options = {"models": ["cheap"], "prices": PRICES, "budget": 999} | options
    return tune(log, out=log.parent / "out", url=host.url, **options)


@pytest.fixture(scope="module")
def coding(tmp_path_factory, quickly):
    conversations = agents.coding(60, "test", steps=6)
    with Hosted(PRICES, agents.coder) as host:
        log, before = logged(tmp_path_factory.mktemp("coding"), host, conversations)
        yield host, conversations, before, log.parent / "out", tuning(host, log, max_cost="65%")


def test_the_bill_is_the_promised_one(coding):
    host, conversations, before, out, found = coding
    results = served(out / "policy.yaml", provider := host.fresh(), conversations)
    assert {result.route for _, result in results} == {"cheap", "strong"}
    assert provider.bill == pytest.approx(sum(row["cost"] for row in found["policy"]["rows"]), rel=0.01)
    assert provider.bill / before == pytest.approx(found["picks"]["target"]["cost_share"]["value"], abs=0.03)
    assert found["always"]["cheap"]["cost_share"]["value"] == pytest.approx(0.2, abs=0.01)


def test_conversations_are_found_by_their_prefixes_and_counted(coding):
    *_, out, found = coding
    table = tabulate(Run.open(out / "run"))
    assert sorted(np.unique(table.groups, return_counts=True)[1]) == [6] * 60
    assert found["changes"]["conversations"] == 60
    assert found["changes"]["conversations_worse"] <= found["changes"]["worse"]


@pytest.mark.parametrize(
    "signal, bound, weight", [("advantage", 0, 0.3), ("advantage", 0, 3), ("route_confidence", 0.7, 0)]
)
def test_the_loop_and_the_columns_weigh_caches_alike(coding, signal, bound, weight):
    table = tabulate(Run.open(coding[3] / "run"))
    picker, (cheap, strong) = Picker(table, None, keep_routes=False), table.policy.routes
    cheap = cheap.changed(when=Condition.model_validate({signal: {"at_least": bound}}))
    policy = table.policy.changed(
        routes=(cheap, strong), gate=table.policy.gate.changed(cost_weight=weight, may_abstain=False)
    )
    looped, simulated = picker.replay(policy, table)[0], picker.simulate([policy], table)[0].outcomes()
    assert looped.route.tolist() == simulated.route.tolist() and looped.cost == pytest.approx(simulated.cost)
    alone = np.choose(looped.route, [route.cost for route in table.routes.values()])
    assert (looped.cost >= alone - 1e-12).all() and (weight == 3 or looped.cost.sum() > alone.sum())


def test_must_stream_leaves_no_second_call(coding, tmp_path):
    found = sweep(coding[3] / "run", out=tmp_path, max_cost="65%", match=True, must_stream=True)
    routes = load_policy(tmp_path / "policy.yaml").routes
    assert len(routes) == 2 and all(route.stream and not route.verify for route in routes)
    assert found["picks"]["target"]["waits"]["high"] == 0


def test_a_limit_draws_whole_conversations_that_are_held_once(coding, tmp_path, monkeypatch):
    import_logs(coding[3].parent / "log.jsonl", out=(path := tmp_path / "rows.jsonl"), limit=120)
    rows = read_jsonl(path)
    assert [len(row["messages"]) for row in rows] == [2, 4, 6, 8, 10, 12] * 20
    assert len({row["conversation_id"] for row in rows}) == 20
    monkeypatch.setattr(question_rows, "MAX_BYTES", int(0.9 * path.stat().st_size))
    read = question_rows.read_rows(path)
    assert read[2].query[1] is read[1].query[1]
    assert (coding[3] / "run/journal.jsonl").stat().st_size < (coding[3] / "imported.jsonl").stat().st_size / 2


@pytest.mark.parametrize("ids", [None, "own", "one for all"])
def test_conversations_that_all_open_alike_stay_apart(tmp_path, write_policy, ids):
    calls = []
    for n in range(90):
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        turns += [{"role": "user", "content": f"Order {n}?"}]
        for count in (1, 3):
            call = {"model": "m", "messages": turns[:count], "response": "Hello", "response_cost": 1}
            calls.append(call | ({"metadata": {"session_id": str(n) if ids == "own" else "app"}} if ids else {}))
    write_jsonl(tmp_path / "log.jsonl", calls)
    models = {"m": {"url": "http://127.0.0.1:9/v1", "name": "m", "price": priced(1)}}
    policy = write_policy(version=2, models=models, routes=[{"name": "m", "model": "m"}])
    record(tmp_path / "log.jsonl", out=tmp_path / "run", policy=policy, reference=True)
    assert sorted(np.unique(tabulate(Run.open(tmp_path / "run")).groups, return_counts=True)[1]) == [2] * 90


def test_too_few_conversations_are_named_before_anything_is_bought(tmp_path):
    with Hosted(PRICES, agents.coder) as host:
        log, _ = logged(tmp_path, host, agents.coding(20, "few", steps=3))
        with pytest.raises(InputError, match="20 conversations are too few: tuning takes 30 at least, and about 300"):
            tuning(host, log)
    assert host.count == 0


def test_each_application_gets_its_own_rule_and_its_own_line(tmp_path):
    with Hosted(PRICES, agents.clerk) as host:
        found = tuning(host, logged(tmp_path, host, agents.two_applications(200, "a"))[0])
        results = served(tmp_path / "out/policy.yaml", host.fresh(), agents.two_applications(20, "b"))
    assert [result.route for _, result in results] == ["cheap", "strong"] * 10
    shares = {name: one["mix"]["cheap"] for name, one in found["applications"].items()}
    assert shares == {"You review contracts for a law firm.": 0, "You sort support tickets.": 1}
    assert "Each application by itself" in (tmp_path / "out/report.html").read_text()
    assert "Only agreement is known" in found["verdict"]


def test_a_small_application_does_not_bear_the_loss_of_a_large_one(tmp_path):
    def row(n):
        is_small = n % 10 == 0
        right = {"cheap": not (is_small and n % 20), "strong": is_small or n % 7 > 0}
        outcomes = {name: {"correct": bool(right[name]), "input_tokens": 9, "output_tokens": 9} for name in right}
        return {"question": f"Question {n}", "set": "small" if is_small else "large", "outcomes": outcomes}

    write_jsonl(tmp_path / "rows.jsonl", map(row, range(300)))
    found = tune(tmp_path / "rows.jsonl", out=tmp_path / "out", prices=PRICES, baseline="strong")
    assert found["always"]["cheap"]["gain"]["low"] > 0 and found["one_model"] == "strong"
    assert found["applications"]["small"]["gain"]["value"] > -0.1


def test_candidates_get_the_logs_settings_marks_and_tags(tmp_path):
    bodies, settings = [], {"temperature": 0.3, "max_tokens": 500, "reasoning_effort": "low"}
    conversations = [[(at, request | settings)] for [(at, request)] in agents.coding(30, "settings", steps=1)]
    with Hosted(PRICES, lambda body: bodies.append(body) or agents.coder(body)) as host:
        log, _ = logged(tmp_path, host, conversations)
        tags = [{"request_tags": ["User-Agent: x", "odd" if n % 2 else "even"]} for n in range(30)]
        write_jsonl(log, [call | tag for call, tag in zip(read_jsonl(log), tags, strict=True)])
        found = tuning(host, log)
    assert bodies[-1]["model"] == "cheap" and settings.items() <= bodies[-1].items()
    assert "cache_control" in json.dumps(bodies[-1]["messages"][-1]) and list(found["sets"]) == ["even", "odd"]
