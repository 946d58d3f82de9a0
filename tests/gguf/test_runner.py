"""Batches, growth and eviction change nothing in what a sequence computes."""

import numpy as np
import pytest

from kenroute.errors import ModelError
from kenroute.messages.queries import Message, Settings
from kenroute.models.backend import Prompt
from kenroute.models.engine.runner import Chunk, Span
from kenroute.models.gguf import runner as runners
from kenroute.models.gguf.context import Context
from kenroute.models.gguf.file import GgufFile
from kenroute.models.gguf.loading import load_engine
from kenroute.models.gguf.spec import GgufSpec
from kenroute.models.registry import open_backend

pytestmark = pytest.mark.usefixtures("no_trial")


@pytest.fixture
def new_runner(tiny_gguf):
    def build(family="llama"):
        spec = GgufSpec(**tiny_gguf(family))
        return load_engine(spec, GgufFile(spec.fetch()), open_backend(spec).chat).runner

    return build


def step(runner, caches, tokens):
    """The last position's states of each."""
    chunks = [
        Chunk(c, t, [Span(c.length + len(t) - 1, c.length + len(t))]) for c, t in zip(caches, tokens, strict=True)
    ]
    runner.run(chunks)
    return np.array([chunk.spans[0].value[0] for chunk in chunks])


def assert_close(found, expected):
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


def texts(count, length):
    return np.random.default_rng(0).integers(2, 250, (count, length)).tolist()


@pytest.mark.parametrize("family", ["llama", "gemma", "hybrid"])
def test_a_cache_that_grows_keeps_its_sequences(new_runner, family, monkeypatch):
    runner, rows = new_runner(family), texts(40, 30)
    expected = [step(runner, [runner.new_cache()], [row + [7]])[0] for row in rows]
    before = (runner._context.cells, runner._context.sequences)
    caches = [runner.new_cache() for _ in rows]
    for start in range(0, 40, 8):
        step(runner, caches[start : start + 8], rows[start : start + 8])
    computed, decode = [], Context.decode
    monkeypatch.setattr(Context, "decode", lambda self, batch: computed.extend(batch) or decode(self, batch))
    assert_close(step(runner, caches, [[7]] * 40), np.array(expected))
    assert len(computed) == 40 and runner._context.cells > before[0] and runner._context.sequences > before[1]


@pytest.mark.parametrize("shape", [(40, 3), (6, 300)], ids=["sequences", "tokens"])
def test_without_memory_to_grow_an_evicted_sequence_is_read_again(new_runner, monkeypatch, shape):
    runner, rows = new_runner(), texts(*shape)
    monkeypatch.setattr(runners, "free_ram", lambda: 0)
    size, caches = (runner._context.cells, runner._context.sequences), [runner.new_cache() for _ in rows]
    for cache, row in zip(caches, rows, strict=True):
        step(runner, [cache], [row])
    assert caches[0].sequence is None and size == (runner._context.cells, runner._context.sequences)
    expected = step(runner, [runner.new_cache()], [rows[0] + [7]])
    assert_close(step(runner, [caches[0].fork(shape[1])], [[7]]), expected)
    assert_close(step(runner, caches[:1], [[7]]), expected)


def test_a_branch_far_behind_a_sliding_window_is_right(new_runner):
    runner, (row,) = new_runner("gemma"), texts(1, 1500)
    trunk = runner.new_cache()
    step(runner, [trunk], [row])
    assert_close(step(runner, [trunk.fork(20)], [[7]]), step(runner, [runner.new_cache()], [row[:20] + [7]]))


def prompt(text, max_tokens=8, **fields):
    return Prompt((Message("user", text),), Settings(max_tokens=max_tokens), **fields)


def test_requests_are_decoded_together_and_stream(tiny_gguf, monkeypatch):
    backend, pieces, sizes, decode = open_backend(GgufSpec(**tiny_gguf())), [], [], Context.decode
    alone = [backend.generate([prompt(f"Question {n}?")])[0] for n in range(8)]
    monkeypatch.setattr(Context, "decode", lambda self, rows: sizes.append(len(rows)) or decode(self, rows))
    prompts = [prompt(f"Question {n}?", on_text=pieces.append if n == 0 else None) for n in range(8)]
    assert [answer.tokens for answer in backend.generate(prompts)] == [answer.tokens for answer in alone]
    assert 8 in sizes and len(pieces) > 1 and "".join(pieces) == alone[0].text


def test_a_prompt_too_long_for_memory_fails_alone(tiny_gguf, monkeypatch):
    backend = open_backend(GgufSpec(**tiny_gguf(context=4096)))
    (before,) = backend.generate([prompt("Who?")])
    monkeypatch.setattr(runners, "free_ram", lambda: 0)
    (failed,) = backend.generate([prompt("#" * 2000)])
    assert isinstance(failed, ModelError) and "cannot grow past 1,024 tokens" in str(failed)
    assert backend.generate([prompt("Who?")])[0].tokens == before.tokens
