"""No control sequence that came from outside reaches the terminal."""

import contextlib
import os
import re
import subprocess
import sys

import pytest

from benchmarks.support.upstream import Say, Upstream
from tests.support.commands import kenroute
from tests.support.tiers import write_policy

HOSTILE = "a\x1b[2Jb\x1b]0;title\x07c\x9b2Jd\be\rf"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@pytest.fixture
def policy(tmp_path):
    with Upstream(Say(f"{HOSTILE}\tnext\nline", usage=None)) as provider:
        yield write_policy(tmp_path, {"a": {"url": provider.url, "name": "model\x1b[2J"}})


def test_answers_warnings_and_errors_are_spelt_out_and_json_stays_exact(policy):
    done = kenroute("ask", "Who?", "--policy", policy)
    assert done.out == "a\\u001b[2Jb\\u001b]0;title\\u0007c\\u009b2Jd\\u0008e\\u000df\tnext\nline\n"
    assert "model\\u001b[2J" in done.err
    for failed in (kenroute("check", HOSTILE), kenroute("ask", f"--{HOSTILE}")):
        assert failed.code == 2 and not CONTROL.search(failed.out + failed.err)
    assert kenroute("ask", "Who?", "--policy", policy, "--json").rows[0]["answer"].startswith(HOSTILE)


@pytest.mark.parametrize("from_file", [False, True])
def test_a_real_terminal_gets_only_our_own_sequences(policy, tmp_path, from_file):
    pty = pytest.importorskip("pty")
    (tmp_path / "questions.txt").write_text("Who?\n")
    question = ["--input", tmp_path / "questions.txt"] if from_file else ["Who?"]
    screen, device = pty.openpty()
    words = [sys.executable, "-m", "kenroute", "ask", *question, "--policy", policy]
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    process = subprocess.Popen(words, stdin=device, stdout=device, stderr=device, env=environment)
    os.close(device)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as reader:
        while piece := reader.read(4096):
            shown += piece
    assert process.wait() == 0 and b"a\\u001b[2Jb" in shown and b"\x1b[" in shown
    assert b"\x1b[2J" not in shown and b"\x07" not in shown
