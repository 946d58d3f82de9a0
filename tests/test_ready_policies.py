"""Each ready policy reaches each of its actions on real questions, with its real models."""

import os
from pathlib import Path

import pytest

from benchmarks.support.upstream import Upstream
from kenroute import Router
from kenroute.policies.loading import load_policy, save_policy
from kenroute.retrievers.store.building import build_index

pytestmark = pytest.mark.skipif(
    not os.environ.get("KENROUTE_TEST_READY"), reason="downloads 11 GB; set KENROUTE_TEST_READY=1 to run it"
)
QUESTIONS = [
    "How many days of paid annual leave do full-time employees get?",
    "What is the capital of France?",
    "What is the chemical symbol for gold?",
    "Which planet is known as the Red Planet?",
    "Who wrote the novel Middlemarch?",
    "Which river flows through Baghdad?",
    "Who painted The Garden of Earthly Delights?",
    "Which actor played Hannibal Lecter in The Silence of the Lambs?",
    "Which band recorded the album Rumours?",
    "Who composed the opera Peter Grimes?",
    "Who directed the film Blade Runner?",
    "Who won the Tour of Flanders in 1937?",
    "What was the name of my first school?",
    "Which village hosted the first cheese fair in Moldova?",
]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    build_index([Path(__file__).parents[1] / "examples" / "handbook"], out := tmp_path_factory.mktemp("i") / "index")
    with Router("cascade") as shared_weights:
        shared_weights.load()
        yield out


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        ("default", {"answer", "retrieve", "abstain"}),
        ("short-answers", {"answer", "retrieve", "escalate", "abstain"}),
        ("four-actions", {"answer", "retrieve", "escalate", "abstain"}),
        ("adaptive-rag", {"answer", "retrieve", "abstain"}),
        ("cascade", {"answer", "escalate", "abstain"}),
        ("doubtful-band", {"answer", "escalate", "abstain"}),
        ("documents-only", {"retrieve", "abstain"}),
        ("remote", {"answer", "escalate"}),
    ],
)
def test_each_action_is_reached(name, actions, index, tmp_path):
    policy = load_policy(name)
    with Upstream("from the server") as server:
        models = {
            n: m.model_copy(update={"url": server.url}) if hasattr(m, "url") else m for n, m in policy.models.items()
        }
        retrievers = {n: r.model_copy(update={"index": index}) for n, r in policy.retrievers.items()}
        save_policy(policy.changed(models=models, retrievers=retrievers), tmp_path / "policy.yaml")
        results = Router(tmp_path / "policy.yaml").ask_many(QUESTIONS)
    assert {result.action for result in results} == actions, [(r.action, r.answer) for r in results]
