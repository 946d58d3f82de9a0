import pytest

from benchmarks.support.upstream import Upstream
from tests.serving.harness import QUICK, UNSURE, serving
from tests.support.tiers import write_policy


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Upstream() as small, Upstream() as large:
        tiers = {"small": {"url": small.url, **QUICK}, "large": {"url": large.url, **QUICK}}
        policy = write_policy(tmp_path_factory.mktemp("api"), tiers, ["small"])
        with serving(policy, keep_alive_seconds=60) as client:
            client.small, client.large = small, large
            yield client


@pytest.fixture
def scripted(shared):
    def script(small=UNSURE, large="Bram Stoker"):
        shared.small.steps, shared.large.steps = [small], [large]
        return shared

    return script


@pytest.fixture(scope="module")
def abstaining(tmp_path_factory):
    with Upstream(UNSURE) as tier:
        policy = write_policy(tmp_path_factory.mktemp("abstaining"), {"only": tier.url}, ["only"])
        with serving(policy) as client:
            yield client
