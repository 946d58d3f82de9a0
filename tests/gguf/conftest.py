import functools

import pytest

from kenroute.models.gguf import loading
from kenroute.models.gguf.file import GgufFile
from tests.support.gguf_files import convert

# llama.cpp takes Gemma's attention scale from the width of a head, and Granite's is 1 unless it is given.
CONFIGS = {"gemma": {"query_pre_attn_scalar": 8}, "granite": {"attention_multiplier": 0.3, "embedding_multiplier": 2.0}}


@pytest.fixture(scope="session")
def checkpoint(tiny):
    return lambda family="llama", **config: tiny(family, **CONFIGS.get(family, {}), **config)


@pytest.fixture(scope="session")
def tiny_gguf(checkpoint, tmp_path_factory):
    """tiny_gguf(family, kind) gives a model of a policy. One thread, since llama.cpp's spin while they wait."""

    @functools.cache
    def make(family="llama", kind="F32", **config):
        path = convert(checkpoint(family, **config), tmp_path_factory.mktemp("gguf") / "tiny.gguf", kind)
        return {"gguf": str(path), "threads": 1}

    return make


@pytest.fixture
def no_trial(monkeypatch):
    """Spares a sound file the child process that first tries it."""
    monkeypatch.setattr(loading, "vetted", lambda spec: GgufFile(spec.fetch()))
