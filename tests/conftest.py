import functools
import itertools

import pytest
import yaml
from hypothesis import settings

from tests.support.tiny import tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KENROUTE_CACHE", str(tmp_path / "kenroute-cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family, **config) gives the folder of a tiny random model."""
    return functools.cache(lambda family="llama", **k: str(tiny_model(tmp_path_factory.mktemp("tiny"), family, **k)))


@pytest.fixture
def write_policy(tmp_path):
    """write_policy(**keys) gives the path of a new policy file."""
    numbers = itertools.count()

    def write(**keys):
        path = tmp_path / f"policy-{next(numbers)}.yaml"
        path.write_text(yaml.safe_dump(keys, sort_keys=False))
        return path

    return write
