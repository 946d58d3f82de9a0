"""What users' programs and stored certificates rest on. None of these values may change."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from kenroute.models.backend import Identity
from kenroute.policies.loading import load_policy
from kenroute.router.binding import bind_profile

FORMATS = Path(__file__).parent / "formats"
HASHES = {
    "adaptive-rag": "17cbc7eeb6770b56",
    "cascade": "cfabeeeb9423e074",
    "short-answers": "0b3618fcde496b39",
    "documents-only": "1aede69f2366a111",
    "doubtful-band": "b756e32094d99cc8",
    "four-actions": "df2d2d011f4e8445",
    "papers-gpu": "0ef727e004d2e068",
    "remote": "950776eaeca16eed",
}
NAMES = {
    "kenroute": "ChatRouter Decision FaissRetriever InputError KenrouteError Result Router register_signal",
    "kenroute.errors": "BudgetError DeadlineError",
    "kenroute.evaluation": "calibrate record sweep",
    "kenroute.evaluation.grading": "GRADERS agrees contains judge_messages parse_verdict ungradable",
    "kenroute.measures.beliefs": "text_energies",
    "kenroute.models.local": "LocalBackend",
    "kenroute.models.specs": "LocalSpec",
    "kenroute.retrievers.index": "IndexInfo IndexRetriever describe_index",
    "kenroute.signals.bte": "features",
}


@pytest.mark.parametrize("name", HASHES)
def test_a_ready_policy_keeps_its_hash(name):
    """One that has been changed since is read from a copy of its released file, as `kenroute init` wrote it."""
    released = FORMATS / "ready-v1" / f"{name}.yaml"
    assert load_policy(released if released.exists() else name).hash == HASHES[name]


def test_a_version_1_policy_keeps_its_hash():
    assert load_policy(FORMATS / "policy-v1.yaml", needs_profile=False).hash == "0cade171ed7e1b5b"


def test_a_version_2_policy_keeps_its_hash():
    assert load_policy(FORMATS / "policy-v2.yaml").hash == "1f8185effdd5e32b"


def test_a_version_1_certificate_still_holds():
    policy = load_policy(FORMATS / "certified-v1" / "policy.yaml")
    assert policy.hash == "c438448b375c0a5f"
    claims = bind_profile(policy, lambda model: Identity(f"made-up/{model}")).certificate
    assert (claims["max_error"], claims["rows"], claims["answered"], claims["wrong"]) == (0.25, 500, 326, 67)


@pytest.mark.parametrize("module", NAMES)
def test_released_import_paths(module):
    assert [name for name in NAMES[module].split() if not hasattr(import_module(module), name)] == []


def test_the_nli_tuning_command_is_where_it_was():
    command = [sys.executable, "-m", "kenroute.evaluation.nli_tuning", "--help"]
    assert "--marker" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
