import errno
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from langchain_core.language_models.fake_chat_models import FakeListChatModel

from benchmarks.support.upstream import Fail, Say, Upstream
from kenroute import Router
from kenroute.cascades.plan import Plan
from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation import record, sweep
from kenroute.evaluation.recording import recorded_keys
from kenroute.evaluation.runs.columns import tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.policies.loading import load_policy
from kenroute.records import Usage
from kenroute.signals.profile import Profile
from kenroute.signals.signal import Key
from kenroute.storage import sole_writer

FORMATS = Path(__file__).parents[1] / "formats"


def rows(count, start=0):
    return [{"question": f"What is {n} doubled?", "answer": str(2 * n)} for n in range(start, start + count)]


def doubled(request):
    return str(2 * int(request.question.split()[2]))


def when_even(request):
    return doubled(request) if int(request.question.split()[2]) % 2 == 0 else "no idea"


class Setup:
    def __init__(self, folder, write_policy, small, large):
        self.folder, self.write_policy, self.small, self.large = folder, write_policy, small, large
        self.out, self.notes = folder / "r.run", []
        self.models = {"small": self.tier(small, "s", 1), "large": self.tier(large, "l", 10)}
        self.routes = [{"name": "direct", "model": "small"}, {"name": "strong", "model": "large"}]

    def tier(self, server, name, price):
        prices = {"input_per_million": price, "output_per_million": price}
        return {"url": server.url, "name": name, "price": prices, "retries": 0, "cooldown_seconds": 0, "concurrency": 2}

    def files(self, questions, name="q.jsonl", **keys):
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in questions))
        return self.folder / name, self.write_policy(cost_unit="usd", models=self.models, routes=self.routes, **keys)

    def record(self, questions, name="q.jsonl", keys=None, **options):
        data, policy = self.files(questions, name, **(keys or {}))
        return record(data, out=self.out, policy=policy, on_note=self.notes.append, **{"budget": 10} | options)

    @property
    def calls(self):
        return self.small.count, self.large.count


@pytest.fixture
def serve(tmp_path, write_policy):
    servers = []

    def start(small=when_even, large=doubled):
        servers.extend([Upstream(small).__enter__(), Upstream(large).__enter__()])
        return Setup(tmp_path, write_policy, *servers[-2:])

    yield start
    for server in servers:
        server.__exit__(None, None, None)


def test_keeps_answers_grades_costs_and_signals(serve):
    setup = serve()
    summary = setup.record(rows(6), keys={"generation": {"max_tokens": 256}})
    assert {name: route["accuracy"] for name, route in summary["routes"].items()} == {"direct": 0.5, "strong": 1.0}
    assert summary["spent"] == pytest.approx(6 * 15 * 11e-6)
    assert "6 by direct, 6 by strong; up to about" in setup.notes[-1]
    table = tabulate(Run.open(setup.out))
    assert table.routes["strong"].cost == pytest.approx([150e-6] * 6)
    assert table.signals[Key("mean_logprob", "direct")].values[:, 0] == pytest.approx([-0.1] * 6)
    assert all(seconds["answer:strong"] > 0 for seconds in table.run.seconds.values())


def test_more_rows_routes_and_thresholds_repeat_no_call(serve):
    setup = serve()
    setup.record(rows(6), limit=2, routes=["direct"])
    assert setup.calls == (2, 0)
    setup.routes[0]["verify"] = {"mean_logprob": {"at_least": -1}}
    assert setup.record(rows(6))["rows"] == 6
    assert setup.record(rows(3, start=5), "more.jsonl")["rows"] == 8
    assert setup.calls == (8, 8)
    setup.routes.append({"name": "brief", "model": "large", "generation": {"max_tokens": 5}})
    setup.record(rows(6))
    assert setup.calls == (8, 14)


def test_rows_are_keyed_by_content(serve):
    setup = serve()
    setup.record(rows(4))
    edited = [*reversed(rows(3)), *rows(1, start=10), *rows(1)]
    edited[0] = edited[0] | {"answer": "wrong"}
    summary = setup.record(edited)
    assert setup.calls == (5, 5)
    assert (summary["rows"], summary["routes"]["strong"]["accuracy"]) == (5, 0.8)
    assert "What is 3 doubled?" not in [row.question for row in Run.open(setup.out).rows]


@pytest.mark.parametrize(("change", "named"), [("name", "another model"), ("prompt", "another prompt")])
def test_answers_of_another_model_or_prompt_are_not_mixed(serve, change, named):
    setup = serve()
    setup.record(rows(2))
    if change == "name":
        setup.models["large"]["name"] = "other"
    else:
        setup.routes[1]["generation"] = {"system": "Be brief."}
    with pytest.raises(InputError, match=f"route 'strong' made with {named}"):
        setup.record(rows(4))
    assert setup.calls == (2, 2)


def test_a_new_price_repeats_no_call(serve):
    setup = serve()
    counts = {"input_tokens": 1000, "cached_tokens": 900, "output_tokens": 50, "reasoning_tokens": 40}
    questions = [rows(1)[0] | {"outcomes": {"strong": {"answer": "0", **counts}}}, *rows(1, start=1)]
    setup.record(questions)
    assert tabulate(Run.open(setup.out)).routes["strong"].cost == pytest.approx([1050 * 10e-6, 15 * 10e-6])
    setup.models["large"]["price"] = {"input_per_million": 2, "output_per_million": 2, "cached_per_million": 1}
    summary = setup.record(rows(1, start=1), "other.jsonl")
    run = Run.open(setup.out)
    assert tabulate(run).routes["strong"].cost == pytest.approx([1200e-6, 30e-6])
    assert summary["routes"]["strong"]["mean_cost"] == pytest.approx(615e-6)
    assert run.draft(run.rows[0], "strong").usage == Usage(**counts) and setup.calls == (2, 1)


def test_a_version_1_run_is_priced_anew_where_it_kept_the_tokens(serve):
    setup = serve()
    setup.record(rows(2))
    entries = [json.loads(line) for line in (setup.out / "journal.jsonl").read_text().splitlines()]
    drafts = [entry["draft"] for entry in entries if entry.get("route") == "strong"]
    drafts[1]["work"]["answer:strong"] *= 2  # a second attempt was billed, whose tokens were not kept
    for draft in (entry["draft"] for entry in entries if "draft" in entry):
        del draft["spent"], draft["tool_calls"], draft["usage"][2:]
    (setup.out / "journal.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    manifest = json.loads((setup.out / "run.json").read_text())
    (setup.out / "run.json").write_text(json.dumps(manifest | {"version": 1}))
    assert sorted(tabulate(Run.open(setup.out)).routes["strong"].cost) == pytest.approx([150e-6, 300e-6])

    setup.models["large"]["price"] = {"input_per_million": 1, "output_per_million": 1}
    setup.record(rows(2))
    assert sorted(tabulate(Run.open(setup.out)).routes["strong"].cost) == pytest.approx([15e-6, 300e-6])
    assert json.loads((setup.out / "run.json").read_text())["version"] == 3 and setup.calls == (2, 2)
    assert any("route strong has answers that were stored without their tokens" in note for note in setup.notes)


def test_studied_signals_and_every_layers_state_are_recorded_only_on_request(write_policy):
    def names(policy, *asked):
        return {key.name for key in recorded_keys(policy, policy.routes, asked)}

    def local(**route):
        keys = {"models": {"m": {"hf": "made-up/m"}}, "routes": [{"name": "direct", "model": "m", **route}]}
        return load_policy(write_policy(**keys), needs_profile=False)

    plain = names(local())
    assert "mean_logprob" in plain and not plain & {"glu", "glu_additive", "logtoku", "kl_map", "answer_state"}
    assert names(local(), "logtoku") - plain == {"logtoku"}
    assert names(local(verify={"answer_confidence": {"at_least": 0.5}})) - plain == {"glu"}
    assert names(local(verify={"kl_signature": {"at_least": 0.5}})) - plain == {"kl_map"}
    certified = load_policy(FORMATS / "certified-v1/policy.yaml")
    read = Plan(certified, Profile.load(certified.gate.profile)).keys
    assert set(read) <= set(recorded_keys(certified, certified.routes, ()))


def test_a_failed_call_is_retried_and_never_graded(serve):
    down = {"What is 1 doubled?"}
    setup = serve(large=lambda request: Fail(500) if request.question in down else doubled(request))
    with pytest.raises(KenrouteError, match="route strong failed on 1 row"):
        setup.record(rows(4))
    strong = tabulate(Run.open(setup.out)).routes["strong"]
    assert strong.graded.tolist() == [True, False, True, True]
    down.clear()
    assert setup.record(rows(4))["routes"]["strong"]["accuracy"] == 1.0
    assert setup.calls == (4, 5)


def test_a_failed_judge_is_asked_again_and_nothing_else_is(serve):
    verdicts = ["hmm"]
    setup = serve(large=lambda request: verdicts[-1] if "candidate" in request.question else "a long reply")
    with pytest.raises(KenrouteError, match="the judge failed on 4 rows"):
        setup.record(rows(2), judge="large")
    assert not Run.open(setup.out).grades
    verdicts.append("Correct")
    summary = setup.record(rows(2))
    assert summary["routes"]["strong"]["accuracy"] == 1.0
    assert setup.calls == (2, 2 + 4 + 4)


def test_another_grader_generates_nothing(serve):
    setup = serve(small=lambda request: f"It is {doubled(request)}")
    assert setup.record(rows(3))["routes"]["direct"]["accuracy"] == 1.0
    assert setup.record(rows(3), grader="exact")["routes"]["direct"]["accuracy"] == 0.0
    assert setup.calls == (3, 3)


def test_logs_without_gold_answers_are_graded_by_agreement(serve):
    setup = serve()
    logs = [
        {
            "messages": [{"role": "system", "content": "Count."}, {"role": "user", "content": row["question"]}],
            "outcomes": {"strong": {"answer": row["answer"], "input_tokens": 70, "output_tokens": 30}},
        }
        for row in rows(4)
    ]
    with pytest.raises(InputError, match="--reference"):
        setup.record(logs)
    summary = setup.record(logs, reference=True)
    assert (summary["measure"], summary["routes"]["direct"]["agreement"]) == ("agreement", 0.5)
    assert summary["routes"]["strong"]["mean_cost"] == pytest.approx(1e-3)
    assert setup.calls == (4, 0)
    assert setup.small.requests[0].body["messages"][0]["content"] == "Count."


def test_logged_grades_cost_nothing(serve):
    setup = serve()
    logged = [{"question": "Why?", "outcomes": {"direct": {"correct": False}, "strong": {"correct": True, "cost": 2}}}]
    summary = setup.record(logged)
    assert setup.calls == (0, 0)
    assert (summary["spent"], summary["routes"]["strong"]["mean_cost"]) == (0, 2)
    assert summary["routes"]["direct"]["accuracy"] == 0.0


def test_rows_that_cannot_be_graded_are_named_and_not_paid_for(serve):
    setup = serve()
    prose = {"question": "What is 9 doubled?", "answer": " ".join(f"word{n}" for n in range(40))}
    assert setup.record([*rows(1), {"question": " ", "answer": "1"}, prose])["rows"] == 1
    assert setup.calls == (1, 1)
    assert any("line 3" in note and "judge" in note for note in setup.notes)


def test_a_route_with_no_documents_is_unsupported_and_ignored(serve):
    setup = serve()
    setup.routes.insert(1, {"name": "grounded", "model": "small", "retriever": "docs"})
    summary = setup.record(rows(2), keys={"retrievers": {"docs": {}}})
    assert summary["routes"]["grounded"]["unsupported"]
    assert list(tabulate(Run.open(setup.out)).routes) == ["direct", "strong"]


def test_a_second_writer_and_a_foreign_folder_are_refused(serve):
    setup = serve()
    with sole_writer(setup.out), pytest.raises(KenrouteError, match="another process"):
        setup.record(rows(1))
    (setup.out / "thesis.txt").write_text("mine")
    with pytest.raises(InputError, match="not a run"):
        setup.record(rows(1))


def test_a_kill_loses_only_the_call_in_flight(serve):
    arrived, release = threading.Event(), threading.Event()

    def large(request):
        if request.question != "What is 5 doubled?" or release.is_set():
            return doubled(request)
        arrived.set()
        return Say("10", hold=release)

    setup = serve(large=large)
    setup.models["large"]["concurrency"] = 1
    data, policy = setup.files(rows(8))
    command = [sys.executable, "-c", "from kenroute.cli.main import main; main()", "record", data, "--budget", "10"]
    with subprocess.Popen([*command, "--policy", policy, "--out", setup.out], stderr=subprocess.DEVNULL) as process:
        reached = arrived.wait(120)
        process.send_signal(signal.SIGKILL)
    release.set()
    assert reached
    with (setup.out / "journal.jsonl").open("a") as journal:
        journal.write('{"kind":"finding","que')
    assert setup.record(rows(8))["routes"]["strong"]["graded"] == 8
    assert setup.calls[1] == 9 and setup.calls[0] <= 16  # the small model was asked meanwhile, all rows at once
    assert len(Run.open(setup.out).drafts["strong"]) == 8


def test_a_full_disk_leaves_the_run_whole(serve, monkeypatch):
    setup = serve()
    setup.record(rows(2))

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(KenrouteError, match="No space left"):
            setup.record(rows(4))
    assert len(Run.open(setup.out).rows) == 2
    assert setup.record(rows(4))["rows"] == 4
    assert setup.calls == (4, 4)


def test_langchain_models_are_honoured(serve):
    setup = serve()
    summary = setup.record(rows(1, start=2), models={"large": FakeListChatModel(responses=["5"])})
    assert setup.calls == (1, 0)
    assert summary["routes"]["strong"]["accuracy"] == 0.0


def test_a_local_run_takes_more_signals_without_generating(tiny, tmp_path, write_policy, monkeypatch):
    from kenroute.cascades.drafting import Drafting

    data, out = tmp_path / "q.jsonl", tmp_path / "r.run"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows(3)))
    keys = {"models": {"m": {"hf": tiny()}}, "generation": {"max_tokens": 4}, "gate": {"layout": "shared"}}
    keys["routes"] = [{"name": "direct", "model": "m", "verify": {"glu": {"at_least": -1}}}]
    record(data, out=out, policy=write_policy(**keys))
    before = tabulate(Run.open(out))
    assert before.signals[Key("p_yes_map")].present.all() and Key("proxy_glu", "direct") not in before.signals
    assert "prompt" in before.signals[Key("first_token_entropy")].work.keys() & before.routes["direct"].work.keys()

    monkeypatch.delattr(Drafting, "recorded")
    notes = []
    changed = write_policy(**keys, signals={"glu": {"top_k": 3}})
    record(data, out=out, policy=changed, signals=["proxy_logprob"], on_note=notes.append)
    after = tabulate(Run.open(out))
    assert after.signals[Key("proxy_logprob", "direct")].present.all()
    assert "glu@direct: recorded with other options" in notes[0]
    glu = [table.signals[Key("glu", "direct")] for table in (before, after)]
    assert glu[1].present.all() and not np.allclose(glu[0].values, glu[1].values)
    assert glu[1].work.keys() == glu[0].work.keys()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_moved_alias_takes_the_certificate_away(serve, streamed):
    dated = ["s-2026-01"]
    setup = serve(small=lambda request: Say(doubled(request), model=dated[0]))
    setup.record(rows(60))
    sweep(setup.out, out=setup.folder / "report", max_error=0.2, max_abstain=0)

    def ask(router):
        if not streamed:
            return router.ask("What is 4 doubled?")
        stream = router.stream("What is 4 doubled?")
        assert "".join(stream) == "8"
        return stream.result

    with Router(setup.folder / "report/policy.yaml") as router:
        assert ask(router).certificate["versions"] == {"small": ["s-2026-01"]}
        dated[0] = "s-2026-06"
        moved = ask(router)
    assert moved.certificate is None and "made with s-2026-01, and 'small' is now s-2026-06" in moved.warnings[0]


def test_a_local_model_gets_a_batch_of_rows_at_once(tiny, tmp_path, write_policy, monkeypatch):
    from kenroute.models.engine.backend import EngineBackend

    plain, events = EngineBackend.answer, []

    async def answer(backend, prompt):
        events.append("asked")
        generation = await plain(backend, prompt)
        events.append("answered")
        return generation

    monkeypatch.setattr(EngineBackend, "answer", answer)
    (data := tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(6)))
    keys = {"models": {"m": {"hf": tiny()}}, "generation": {"max_tokens": 4}, "routes": [{"name": "r", "model": "m"}]}
    record(data, out=tmp_path / "r.run", policy=write_policy(**keys))
    assert events == ["asked"] * 6 + ["answered"] * 6
