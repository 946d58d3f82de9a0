"""Fetching models from a hub of our own on loopback, and from the cache alone."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from kenroute.errors import ModelError
from kenroute.models.loading.hub import fetch

COMMIT = "a" * 40
FETCH = """
from kenroute import KenrouteError
from kenroute.models.loading.hub import commit_of, fetch
try:
    print("commit", commit_of(fetch("made-up/model")))
except KenrouteError as error:
    print("error", error)
"""


@pytest.fixture
def cache(tmp_path):
    repo = tmp_path / "hub" / "models--made-up--model"
    (repo / "refs").mkdir(parents=True)
    (repo / "refs" / "main").write_text(COMMIT)
    (snapshot := repo / "snapshots" / COMMIT).mkdir(parents=True)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        (snapshot / name).write_text("{}")
    return snapshot


def fetched(snapshot, port):
    env = os.environ | {"HF_HUB_CACHE": str(snapshot.parents[2]), "HF_ENDPOINT": f"http://127.0.0.1:{port}"}
    return subprocess.run([sys.executable, "-c", FETCH], env=env, capture_output=True, text=True, timeout=90).stdout


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_a_cached_model_opens_no_connection(cache):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        assert fetched(cache, silent_hub.getsockname()[1]) == f"commit {COMMIT}\n"
        silent_hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent_hub.accept()


def test_a_download_cut_half_way_is_named_when_offline(cache):
    (cache / "model.safetensors").unlink()
    output = fetched(cache, closed_port())
    assert output.startswith("error") and "made-up/model" in output


def test_an_uncached_model_is_named_when_offline(cache):
    shutil.rmtree(cache.parents[1])
    assert fetched(cache, closed_port()).startswith("error cannot fetch model 'made-up/model'")


def test_a_missing_folder_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        fetch(str(tmp_path / "absent"))
