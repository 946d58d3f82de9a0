"""`kenroute serve --learn`, as a process, against a provider that keeps its own bill."""

import json
import signal
import stat
import time

import pytest

from benchmarks.support.upstream import Say, Upstream
from kenroute import Router
from tests.learning.world import PRICES, World
from tests.serving.harness import command, until
from tests.support.commands import kenroute


def figures(folder):
    return kenroute("report", folder / "state", "--json").rows[0]


def test_it_starts_safe_gets_cheaper_survives_a_kill_and_goes_back(tmp_path):
    world = World()
    with Upstream(world) as provider:
        options = world.options(tmp_path, provider.url)
        with command(tmp_path, *options) as client:
            said = client.log.read_text()
            assert f"prompts go to: {provider.url.split('/')[2]} (cheap, strong)" in said and "keeps a sample" in said
            replies = world.ask(client, 200)
            assert {reply["model"] for reply in replies} == {"strong"}
            assert client.http.post("/v1/feedback", json={"id": replies[0]["id"], "score": 1}).status_code == 200
            until(lambda: "serving policy-1.yaml" in client.log.read_text(), 180)
            until(lambda: world.model_of(client) == "cheap")
            client.process.send_signal(signal.SIGHUP)
            until(lambda: "reloaded" in client.log.read_text())
            assert {reply["model"] for reply in world.ask(client, 20)} == {"cheap"}
            until(lambda: figures(tmp_path)["spent"] == pytest.approx(world.bill) and figures(tmp_path)["quality"])
            assert client.metric("kenroute_model_cost_total", model="cheap", route="cheap") > 0
            assert client.metric("kenroute_comparisons_total", mode="watch", result="agree") > 0
        # Leaving the block has killed it.
        asked = [request.question for request in provider.requests if request.body["model"] == "strong"]
        assert len(asked) == len(set(asked))  # tuning reused what callers had paid for
        with command(tmp_path, *options) as client:
            assert world.model_of(client) == "cheap"
            world.is_spoilt = True
            models = [world.ask(client, 4)[0]["model"] for _ in range(30) if not time.sleep(0.05)]
            assert models[0] == "cheap" and models[-1] == "strong" and "quality fell" in client.log.read_text()
            client.process.terminate()
            assert client.process.wait(30) == 0
        found = figures(tmp_path)
        assert found["spent"] == pytest.approx(world.bill, rel=0.01) and 0 < found["learning_cost"] < found["spent"]
        assert found["baseline_cost"] == pytest.approx(0.002 * found["requests"]) and found["feedback"]["liked"] == 1
        assert [change["policy"] for change in found["changes"]] == ["the baseline", "policy-1.yaml", "the baseline"]
        assert found["quality"]["high"] < 0
        page = (tmp_path / "state/report.html").read_text()
        assert "&lt;script&gt;" in page and "<script" not in page
        with Router(tmp_path / "state/policy-1.yaml") as kept:
            assert kept.decide("Repeat 1").route == "cheap"
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "state").glob("books.*")}
    assert modes == {0o600} and stat.S_IMODE((tmp_path / "state").stat().st_mode) == 0o700


def test_a_kill_during_a_tuning_loses_nothing_that_was_paid_for(tmp_path):
    world = World()
    with Upstream(lambda request: Say(world(request), delay=0.2 * (request.body["model"] == "cheap"))) as provider:
        with command(tmp_path, *world.options(tmp_path, provider.url)) as client:
            world.ask(client, 160)
            until(lambda: provider.count > 170, 180)
        with command(tmp_path, *world.options(tmp_path, provider.url)) as client:
            until(lambda: "serving policy-1.yaml" in client.log.read_text(), 180)
    asked = [(request.body["model"], request.question) for request in provider.requests]
    assert len(asked) == len(set(asked)) == 320 and figures(tmp_path)["spent"] == pytest.approx(world.bill)


def test_a_worse_model_is_never_served_and_learning_stays_within_its_budget(tmp_path):
    world = World()
    world.is_spoilt = True
    with Upstream(world) as provider, command(tmp_path, *world.options(tmp_path, provider.url, 0.45)) as client:
        world.ask(client, 160)
        until(lambda: figures(tmp_path)["waiting"], 180)
        assert {reply["model"] for reply in world.ask(client, 40)} == {"strong"}
        assert 0.05 < world.bill - 200 * 0.002 <= 0.7 * 0.45  # all the verdicts would come to 0.38
        assert "nothing cheaper is as good" in client.log.read_text()


def test_a_strong_models_answers_teach_a_local_one(tmp_path, tiny):
    (tmp_path / "prices.json").write_text(json.dumps(PRICES))
    world = World()
    with Upstream(world) as provider:
        models = ["--local", tiny(), "--escalate-to", f"strong@{provider.url}", "--prices", tmp_path / "prices.json"]
        with command(tmp_path, *models, "--learn", tmp_path / "state", "--budget", 1) as client:
            for number in range(150):
                client.post(messages=[{"role": "user", "content": f"Repeat {number}"}], max_tokens=3).raise_for_status()
            until(lambda: figures(tmp_path)["waiting"], 240)
            assert "nothing cheaper is as good" in client.log.read_text() and provider.count == 150
    swept = json.loads((tmp_path / "state/lessons-1/tuning/sweep.json").read_text())
    assert swept["always"]["local"]["agreement"]["value"] < 0.1  # its weights are random


LEARN = ["--learn", "state", "--budget", "1"]
POOL = ["--baseline", "gpt-5.5", "--model", "gpt-5.6-luna", "--url", "http://127.0.0.1:9/v1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (POOL, "--baseline is for learning"),
        (["--max-loss", "0"], "--max-loss is for learning"),
        ([*POOL, "--learn", "state"], "--budget 5"),
        ([*POOL, "--learn", "state", "--budget", "nan"], "--budget 5"),
        (["--model", "gpt-5.5", *LEARN], "with --baseline"),
        (LEARN, "one of --model, --policy and --escalate-to"),
        ([*POOL, *LEARN, "--max-loss", "200"], "points from 0 to 100"),
        ([*POOL, "--model", "unheard-of", *LEARN], "no price is known for unheard-of"),
        ([*POOL, *LEARN, "--api-key-env", "NO_SUCH_KEY"], "NO_SUCH_KEY"),
        ([*POOL, "--learn", ".", "--budget", "1"], "holds other files"),
        ([*POOL, *LEARN, "--replicas", "2"], "does not run on Ray"),
        (["--baseline", "strong", "--model", "cheap", "--prices", "prices.json", *LEARN], "provider of"),
        (["--state", "localhost"], "redis://HOST"),
    ],
)
def test_a_mistake_is_said_at_the_start(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.yaml").write_text("mine")
    (tmp_path / "prices.json").write_text(json.dumps(PRICES))
    done = kenroute("serve", "--port", "0", *options)
    assert done.code and message in done.err and (tmp_path / "policy.yaml").read_text() == "mine"
