"""Replicas on one real Redis or Valkey server."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from benchmarks.support.servers import redis_server
from benchmarks.support.upstream import Say, Upstream, dead_url
from kenroute.concurrency import blocking
from kenroute.router.warmth import SharedWarmth, Turn
from kenroute.sharing import SharedState
from tests.learning.world import World
from tests.serving.harness import command, serving, until
from tests.support.commands import kenroute
from tests.support.tiers import write_policy

pytestmark = pytest.mark.skipif(
    not (shutil.which("redis-server") or shutil.which("valkey-server")), reason="needs redis-server or valkey-server"
)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def replica(stack, folder, provider, port, **keys):
    folder.mkdir()
    state = stack.enter_context(closing(SharedState(f"redis://127.0.0.1:{port}")))
    return stack.enter_context(serving(write_policy(folder, {"only": provider.url}, **keys), state=state))


def test_two_replicas_share_one_cap_and_stop_paying_while_the_server_is_down(tmp_path, port):
    limits = {"max_cost_per_period": 1.0, "ledger": "own.json"}
    with Upstream(Say("ok", delay=0.01)) as provider, ExitStack() as stack:
        clients = [replica(stack, tmp_path / name, provider, port, limits=limits) for name in "ab"]
        with redis_server(tmp_path, port):
            assert [client.post(max_tokens=5).status_code for client in clients * 10] == [200] * 20
        refused = clients[0].post(max_tokens=5)
        assert refused.status_code == 429 and provider.count == 20
        assert f"the state server at 127.0.0.1:{port} cannot be used" in refused.text
        with redis_server(tmp_path, port), ThreadPoolExecutor(8) as callers:  # it comes back empty
            until(lambda: clients[1].post(max_tokens=5).status_code == 200)
            statuses = list(callers.map(lambda client: client.post(max_tokens=5).status_code, clients * 40))
    assert 429 in statuses and 0.8 < 0.02 * provider.count <= 1.0


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_continued_on_another_replica(tmp_path, port, stream):
    with redis_server(tmp_path, port), Upstream("Stoker") as provider, ExitStack() as stack:
        first, second = (replica(stack, tmp_path / name, provider, port).openai.responses for name in "ab")
        made = first.create(model="any", input="Who?", stream=stream)
        made = second.create(
            model="any", input="When?", previous_response_id=(list(made)[-1].response if stream else made).id
        )
        first.create(model="any", input="Where?", previous_response_id=made.id)
    sent = [message["content"] for message in provider.requests[-1].body["messages"]]
    assert sent == ["Who?", "Stoker", "When?", "Stoker", "Where?"]


def test_a_conversations_model_is_known_on_another_replica(tmp_path, port):
    with closing(SharedState(f"redis://127.0.0.1:{port}")) as state:
        first, second = SharedWarmth(state), SharedWarmth(state)
        with redis_server(tmp_path, port):
            blocking(first.keep(b"turn", Turn({"large": (4e9, 100)}, "large", 7)))
            assert blocking(second.first_of([b"other", b"turn"])).holder == "large"
        assert blocking(first.first_of([b"turn"])).holder == "large" and not blocking(second.first_of([b"turn"]))


def test_replicas_follow_one_learner_and_another_takes_its_place(tmp_path, port):
    world, folders = World(), [tmp_path / name for name in "ab"]
    with redis_server(tmp_path, port) as url, Upstream(world) as provider, ExitStack() as stack:
        for folder in folders:
            folder.mkdir()
        leader, follower = (
            stack.enter_context(command(folder, *world.options(folder, provider.url), "--state", url))
            for folder in folders
        )
        assert "another replica is the learner" in follower.log.read_text()
        world.ask(follower, 160)
        until(lambda: "serving policy-1.yaml" in leader.log.read_text(), 180)
        until(lambda: world.model_of(follower) == world.model_of(leader) == "cheap")
        until(lambda: kenroute("report", folders[0] / "state", "--json").rows[0]["spent"] == pytest.approx(world.bill))
        leader.process.terminate()
        until(lambda: "serving policy-1.yaml: another replica was the learner" in follower.log.read_text())
        world.is_spoilt = True
        until(lambda: world.model_of(follower) == "strong")


def test_a_server_that_is_not_there_is_said_at_the_start_without_its_password():
    place = dead_url().split("/")[2]
    done = kenroute("serve", "--port", "0", "--state", f"redis://:secret@{place}")
    assert done.code == 1 and f"{place} cannot be used" in done.err and "secret" not in done.err
