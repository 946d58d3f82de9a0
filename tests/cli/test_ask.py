"""`kenroute ask` as a chat tool."""

import subprocess
import sys

import pytest

from benchmarks.support.upstream import Say, Upstream
from tests.support.commands import kenroute
from tests.support.tiers import write_policy as remote_policy


def command(policy, *arguments):
    return [sys.executable, "-m", "kenroute", "ask", *arguments, "--policy", str(policy)]


def test_one_line_gives_the_route_the_reason_and_the_cost(tmp_path):
    with Upstream(Say("Shelley", logprob=-3)) as small, Upstream("Bram Stoker") as large:
        policy = remote_policy(tmp_path, {"small": small.url, "large": large.url}, ["small"])
        done, every = (
            kenroute("ask", "Who?", "--policy", policy),
            kenroute("ask", "Who?", "--policy", policy, "--steps"),
        )
    (line,) = done.err.splitlines()
    assert done.out == "Bram Stoker\n" and len(every.err.splitlines()) == 3
    assert line.startswith("route large, not verified; small rejected: mean_logprob -3 is below -0.5; 0.04 usd")


def test_a_warning_that_rows_share_is_said_once(tmp_path):
    (questions := tmp_path / "questions.txt").write_text("".join(f"Question {n}?\n" for n in range(12)))
    with Upstream(Say("Bram", finish="length")) as tier:
        done = kenroute("ask", "--input", questions, "--policy", remote_policy(tmp_path, {"only": tier.url}))
    (warning,) = [line for line in done.err.splitlines() if line.startswith("warning")]
    assert len(done.out.splitlines()) == 12
    assert warning.startswith("warning: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10 and 2 more: ")


def test_the_first_words_are_shown_before_the_last_are_written(tmp_path):
    with Upstream(Say("First " + "word " * 3000, gap=0.02)) as tier:
        with subprocess.Popen(
            command(remote_policy(tmp_path, {"only": {"url": tier.url, "name": "gpt-4o"}}), "Hi"),
            stdout=subprocess.PIPE,
        ) as child:
            first = child.stdout.read(5)
            child.kill()
        assert first == b"First" and tier.dropped.wait(30)


@pytest.mark.parametrize(
    ("arguments", "piped", "asked"),
    [
        (["Sum it up"], "Café\r\nnotes\r\n".encode("utf-16"), "Sum it up\n\nCafé\nnotes"),
        ([], b"Who?\n", "Who?"),
        (["Who?"], b"", "Who?"),
    ],
)
def test_piped_text_follows_the_question(tmp_path, arguments, piped, asked):
    with Upstream("ok") as tier:
        subprocess.run(command(remote_policy(tmp_path, {"only": tier.url}), *arguments), input=piped, check=True)
    assert tier.requests[0].question == asked


def test_a_pipe_that_stays_empty_does_not_hang_it(tmp_path):
    with Upstream("ok") as tier:
        asked = command(remote_policy(tmp_path, {"only": tier.url}), "Who?")
        with subprocess.Popen(asked, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as child:
            assert b"nothing came through the pipe" in child.stderr.read() and child.wait() == 0


def test_it_says_which_model_is_loading(tiny, write_policy):
    policy = write_policy(
        models={"m": {"hf": tiny(context=96)}}, generation={"max_tokens": 2}, routes=[{"name": "direct", "model": "m"}]
    )
    assert f"loading {tiny(context=96)}" in kenroute("ask", "Hi", "--policy", policy).err
