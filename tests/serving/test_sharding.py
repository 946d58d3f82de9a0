"""The parts of a sharded recording that need no Ray."""

import json
import pickle
import sys

import pytest
from langchain_core.language_models import FakeListChatModel

from benchmarks.support.upstream import Fail, Upstream, dead_url
from kenroute import InputError
from kenroute.evaluation.recording import record
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.runs.sharding import Worker, shards
from kenroute.router.operations.cluster import ray_for
from tests.support.tiers import write_policy


@pytest.fixture(autouse=True)
def _no_ray(monkeypatch):
    monkeypatch.setattr("kenroute.router.operations.cluster.require_ray", lambda: None)
    monkeypatch.setitem(sys.modules, "ray", None)  # importing it now fails, so it cannot start out here


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "questions.jsonl"
    path.write_text("".join(json.dumps({"question": q, "answer": "ok"}) + "\n" for q in "abcadb"))
    return path


def test_workers_pay_once_for_each_query_and_report_failures(tmp_path, data):
    with Upstream() as first, Upstream(lambda request: Fail(503) if request.question == "d" else "ok") as second:
        policy = write_policy(tmp_path, {"first": first.url, "second": {"url": second.url, "retries": 0}})
        record(data, out=tmp_path / "run", policy=policy, routes=["first"], budget=100)
        run = Run.open(tmp_path / "run")
        todo = shards(run, run.rows, 2)
        assert [sorted(row.question for row in shard.rows) for shard in todo] == [list("aabb"), list("cd")]
        worker = Worker(run.policy.to_dict(), ["first", "second"], [], [])
        done = [pickle.loads(pickle.dumps(worker.record(shard))) for shard in todo]  # as Ray would carry them
    assert (first.count, second.count) == (4, 4)
    assert [(len(one.findings), round(one.spent, 6)) for one in done] == [(2, 0.04), (1, 0.02)]
    assert [(what, error.retryable) for one in done for what, error in one.failures] == [("route second", True)]


def test_python_objects_cannot_go_to_workers(tmp_path, data):
    policy, models = write_policy(tmp_path, {"only": dead_url()}), {"only": FakeListChatModel(responses=["ok"])}
    with pytest.raises(InputError, match="model 'only' is a Python object"):
        record(data, out=tmp_path / "run", policy=policy, models=models, ray_workers=2, budget=100)


@pytest.mark.parametrize("amount", ["many", "-1", "nan", "1.5"])
def test_a_workers_share_is_checked(monkeypatch, amount):
    monkeypatch.setenv("KENROUTE_RAY_GPUS", amount)
    with pytest.raises(InputError, match="KENROUTE_RAY_GPUS"), ray_for(1):
        pass
