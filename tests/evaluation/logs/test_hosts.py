"""Where a logged model's prompts may go, and whose logged answers count."""

import json

import pytest

from benchmarks.support.upstream import Upstream
from kenroute.errors import InputError
from kenroute.evaluation import tune
from kenroute.evaluation.edits import Edits
from kenroute.evaluation.runs.rows import run_rows
from kenroute.evaluation.runs.run import Grading
from kenroute.evaluation.tuning.pools import Pool
from kenroute.policies.loading import load_policy

OPENAI = "https://api.openai.com/v1"


@pytest.fixture(autouse=True)
def no_gateway(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


def call(number, model="gpt-4o", **more):
    messages = [{"role": "user", "content": f"What is twice {number}?"}]
    response = {"choices": [{"message": {"role": "assistant", "content": str(2 * number)}}]}
    return {"model": model, "messages": messages, "response": response, "response_cost": 0.01, **more}


def pool_of(tmp_path):
    pool = Pool(
        [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()], lambda note: None, Edits()
    )
    pool.add_logged(())
    return pool


@pytest.mark.parametrize(
    "shown, url",
    [
        ([{"custom_llm_provider": "openai", "api_base": OPENAI}], OPENAI),
        ([{"custom_llm_provider": "openai"}], OPENAI),
        ([{}], None),
        ([{"custom_llm_provider": "openai", "litellm_params": {"api_base": "http://127.0.0.1:9/v1"}}], None),
        ([{"custom_llm_provider": "openai", "metadata": {"api_base": "http://127.0.0.1:9/v1"}}], None),
        ([{"custom_llm_provider": "azure"}], None),
        ([{"custom_llm_provider": "openai", "api_base": "http://127.0.0.1:9/v1"}], None),
        ([{"api_base": "https://api.openai.com@example.invalid/v1"}], None),
        ([{"api_base": OPENAI}, {"custom_llm_provider": "azure"}], None),
    ],
)
def test_only_the_log_can_show_that_the_maker_was_used(imported, tmp_path, shown, url):
    imported([call(number, **more) for number, more in enumerate(shown)])
    pool = pool_of(tmp_path)
    pool.add("gpt-4o")  # as --baseline does
    assert pool.models["gpt-4o"].get("url") == url
    pool.add("openai/gpt-4o")
    assert pool.models["gpt-4o"]["url"] == OPENAI


def test_a_name_copied_from_a_gateways_log_chooses_no_server(imported, tmp_path):
    imported([call(1, "openai/gpt-4o", api_base="http://127.0.0.1:9/v1")])
    pool = pool_of(tmp_path)
    assert "url" not in pool.models[pool.add("openai/gpt-4o")]


def test_an_address_in_a_log_is_never_called(tmp_path):
    with Upstream("2") as server:
        calls = [call(n, f"other@{server.url}" if n < 3 else "big", api_base=server.url) for n in range(40)]
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, calls)))
        prices = {name: {"input_per_million": 1, "output_per_million": 1} for name in ("big", "other")}
        with pytest.raises(InputError, match="provider is not known"):
            tune(tmp_path / "log.jsonl", out=tmp_path / "out", prices=prices, budget=1)
    assert server.count == 0


@pytest.mark.parametrize("where", ["outcome", "line"])
def test_a_route_does_not_inherit_the_answers_of_its_old_model(imported, write_policy, where):
    def line(number, model):
        named = {"model": model}
        outcome = {"answer": "a", **(named if where == "outcome" else {})}
        entry = {"kenroute_log": 1, "route": "strong", "messages": call(number)["messages"], "answer": "a"}
        return entry | {"outcomes": {"strong": outcome}} | (named if where == "line" else {})

    rows, notes = imported([line(1, "gpt-4o-2024-08-06"), line(2, "gpt-4")]), []
    models = {"m": {"url": "http://127.0.0.1:9/v1", "name": "gpt-4o"}}
    policy = load_policy(write_policy(version=2, models=models, routes=[{"name": "strong", "model": "m"}]))
    assert [list(row.outcomes) for row in run_rows(rows, policy, Grading(), notes.append)] == [["strong"], []]
    assert "by gpt-4: 1" in notes[0]


def test_a_decision_log_keeps_its_tools_and_format(imported):
    settings = {"tools": [{"type": "function", "function": {"name": "f"}}], "response_format": {"type": "json_object"}}
    [row] = imported([{"kenroute_log": 1, "messages": call(1)["messages"], **settings}])
    assert row.settings == settings
