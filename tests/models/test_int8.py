"""Quantised weights, guessed tokens and the caches of conversations."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from kenroute.errors import ModelError
from kenroute.messages.queries import Message, Settings
from kenroute.models.backend import Capture, Prompt
from kenroute.models.engine import conversations
from kenroute.models.engine.guessing import Guesser
from kenroute.models.torch import int8, quantising
from kenroute.models.torch.backend import LocalBackend
from kenroute.models.torch.spec import LocalSpec
from kenroute.storage import cache_folder

TOPS = Capture(logprobs=True, top_k=3, states=True, readers={dict: lambda trace: (trace.top_logits, trace.states)})
LONG = "Who wrote the answer to the question? " * 30


def backend(folder, **keys):
    gc.collect()  # so that no earlier test's engine is shared
    return LocalBackend(LocalSpec(hf=folder, **keys))


def said(tier, *turns, tokens=12, **settings):
    messages = tuple(Message(("user", "assistant")[n % 2], text) for n, text in enumerate(turns))
    return tier.generate([Prompt(messages, Settings(max_tokens=tokens, **settings), capture=TOPS)])[0]


def counting(tier, monkeypatch):
    """The tokens of each forward call from now on."""
    calls, run = [], tier.engine.runner.run
    monkeypatch.setattr(tier.engine.runner, "run", lambda c: calls.append(sum(len(one.tokens) for one in c)) or run(c))
    return calls


@pytest.mark.parametrize("kernel", [int8.Kernel(), int8.best_kernel()])
@pytest.mark.parametrize(("tokens", "width"), [(4, 128), (40, 96)])
def test_a_kernel_survives_outliers_and_ignores_the_batch(kernel, tokens, width):
    torch.manual_seed(0)
    x, weights = torch.randn(tokens, width), torch.randn(2, 70, width)
    x[:, 7] *= 40
    x[0] *= 1000
    quantised = [int8.quantised(weight) for weight in weights]
    layers = [int8.Joined(kernel.product(kernel.stored(w), scales, width), [70]) for w, scales in quantised]
    for weight, layer in zip(weights, layers, strict=True):
        exact = x @ weight.T
        assert ((layer.output(0, x) - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.03
        np.testing.assert_allclose(layer.output(0, x[1:2]), layer.output(0, x)[1:2], atol=1e-3)


def test_a_processor_without_vnni_gets_a_kernel_that_does_not_overflow():
    code = "from kenroute.models.torch import int8; assert int8._seconds(int8.best_kernel()) < 1"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)


def test_a_torch_without_onednn_gets_the_portable_kernel(monkeypatch):
    monkeypatch.setattr(int8.IntegerKernel, "stored", lambda *_: torch.ops.onednn.no_such_operator)
    assert type(int8.best_kernel.__wrapped__()) is int8.Kernel


@pytest.mark.parametrize("family", ["llama", "qwen", "gemma", "phi", "granite", "experts", "hybrid", "gpt2"])
def test_an_int8_model_stays_near_float32(tiny, family):
    exact, rough = (backend(tiny(family), **keys) for keys in ({}, {"quantize": "int8"}))
    found = [said(tier, "What is the capital?", tokens=1).evidence[dict][0] for tier in (exact, rough)]
    assert 0 < np.abs(found[0] - found[1]).max() < 0.5
    assert rough.engine.runner.can_branch == exact.engine.runner.can_branch
    assert rough.count_parameters() == exact.count_parameters()


def test_a_model_is_quantised_once_and_again_when_its_file_changes(tiny, monkeypatch):
    folder, first = tiny(hidden_size=64), None
    for reads_checkpoint in (True, False):
        with monkeypatch.context() as patch:
            if not reads_checkpoint:
                patch.setattr(quantising, "_checkpoint", None)
            tokens = said(backend(folder, quantize="auto", device="cpu"), "Who?").tokens
        first = first or tokens
    assert tokens == first
    [before] = cache_folder().glob("int8/*/*")
    Path(folder, "model.safetensors").touch()
    backend(folder, quantize="int8").load()
    [after] = cache_folder().glob("int8/*/*")
    assert after != before
    whole = (after / "lm_head").read_bytes()
    for damaged in (b"cut", whole[:-9000] + bytes(9000)):
        (after / "lm_head").write_bytes(damaged)
        with pytest.raises(ModelError, match="quantised copy .* is damaged .* delete"):
            backend(folder, quantize="int8").load()


def test_a_guess_is_what_followed_the_longest_match():
    guesser = Guesser([1, 2, 3, 4, 5, 6, 9, 3, 7, 1], 4)
    assert guesser.guess(7) == [2]
    guesser.add(2)
    guesser.add(3)
    assert (guesser.guess(7), guesser.guess(2)) == ([4, 5, 6, 9, 3], [4, 5])
    guesser.add(8)
    assert guesser.guess(7) == []


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0}])
def test_guesses_change_nothing_but_the_number_of_calls(tiny, monkeypatch, settings):
    tier = backend(tiny())
    plain = said(tier, "Who?", tokens=30, **settings)
    truth = [*tier.ids(Prompt((Message("user", "Who?"),), Settings())), *plain.tokens]

    def two_right_then_wrong(guesser, most):
        return [*truth[guesser._length :][:2], 5, 6][:most]

    monkeypatch.setattr(Guesser, "guess", two_right_then_wrong)
    monkeypatch.setattr(tier.engine.runner, "free_rows", 8)
    calls = counting(tier, monkeypatch)
    guessed = said(tier, "Who?", tokens=30, **settings)
    assert guessed.tokens == plain.tokens and len(calls) <= len(plain.tokens) / 3 + 2
    np.testing.assert_allclose(guessed.logprobs, plain.logprobs, atol=1e-3)
    np.testing.assert_allclose(guessed.evidence[dict][1], plain.evidence[dict][1], atol=1e-2)


def test_a_second_turn_reads_only_what_is_new(tiny, monkeypatch):
    tier = backend(tiny())
    cold = said(tier, LONG, "Yes", "Who?")
    tier.engine.runner.conversations._kept.clear()
    said(tier, LONG)
    calls = counting(tier, monkeypatch)
    warm = said(tier, LONG, "Yes", "Who?")
    assert calls[0] < 30 < warm.usage.input_tokens / 5
    assert (warm.tokens, warm.cached_tokens) == (cold.tokens, cold.cached_tokens)


def test_kept_conversations_are_bounded_and_free_their_slots(tiny, monkeypatch):
    tier = backend(tiny())
    monkeypatch.setattr(conversations, "_MOST", 3)
    lengths = [said(tier, f"{LONG[:400]} {n} {LONG}", tokens=2).usage.input_tokens for n in range(10)]
    pool = tier.engine.runner._pool
    pool._collect()
    assert lengths[0] < np.count_nonzero(pool._used) < 3 * lengths[0] + 10


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU's OpenMP slows down beside an idle team")
def test_a_callers_idle_openmp_threads_are_ended_and_come_back():
    program = """
import os, time, torch
from kenroute.models.loading import compute
threads = lambda: time.sleep(0.2) or len(os.listdir("/proc/self/task"))
compute.run(threads)
torch.set_num_threads(3)
torch.ones(2**22).exp()
before = threads()
compute.dismiss_callers_team()
print(before - threads(), int(torch.ones(2**22).sum()), threads() - before)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["2", str(2**22), "0"]
