"""Real Ray, which probes cloud metadata addresses when it starts, and so runs only where there is no way out."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.serving.ray_scenarios import NOT_ISOLATED

ROOT = Path(__file__).parents[2]
# With its own process table too, so that every process of Ray's ends when the scenario does.
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def isolated(scenario, *arguments):
    if find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("making a network namespace needs Linux's unshare and ip")
    prefix = UNSHARE + ["--map-root-user"] * (os.geteuid() != 0)
    if (trial := subprocess.run([*prefix, "ip", "link", "set", "lo", "up"], capture_output=True, text=True)).returncode:
        pytest.skip(f"no network namespace can be made here: {trial.stderr.strip()}")
    dropped = ("RAY_", "KENROUTE_API_KEY", "KENROUTE_RAY_")
    env = {k: v for k, v in os.environ.items() if not k.startswith(dropped) and not k.lower().endswith("_proxy")}
    with tempfile.TemporaryDirectory() as scratch:  # short, since Ray's socket paths must be
        env |= {"RAY_TMPDIR": scratch, "HOME": scratch, "HF_HUB_OFFLINE": "1", "KENROUTE_RAY_CPUS": "0.5"}
        env["RAY_worker_niceness"] = "0"  # at Ray's 15, a busy machine starves the replicas
        words = [*prefix, sys.executable, "-m", "tests.serving.ray_scenarios", os.readlink("/proc/self/ns/net")]
        done = subprocess.run(
            [*words, scenario, *map(str, arguments)], cwd=ROOT, env=env, capture_output=True, text=True, timeout=900
        )
        said = "".join(log.read_text()[-1500:] for log in Path(scratch).glob("ray/session_latest/logs/raylet.err"))
    if done.returncode == NOT_ISOLATED:
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:] + said
    print(done.stdout)


@pytest.fixture
def policy(tiny, write_policy):
    routes = [
        {"name": "direct", "model": "small", "when": {"p_yes": {"at_least": 0}}, "verify": {"glu": {"at_least": -1e9}}},
        {"name": "strong", "model": "large"},
    ]
    models = {"small": {"hf": tiny()}, "large": {"hf": tiny("gpt2")}}
    return write_policy(models=models, routes=routes, generation={"max_tokens": 8})


def test_replicas_scale_up_and_outlive_a_kill(tmp_path, policy):
    isolated("replicas", tmp_path, policy)


def test_no_port_is_open_to_other_machines_without_a_token(tmp_path):
    isolated("ports", tmp_path)


def test_sighup_replaces_the_replicas_with_no_failed_request(tmp_path):
    isolated("reloaded", tmp_path)


def test_a_sharded_recording_equals_a_plain_one(tmp_path, policy):
    isolated("sharded", tmp_path, policy)


def test_shards_together_keep_to_the_budget(tmp_path):
    isolated("paid", tmp_path)
