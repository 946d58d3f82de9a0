"""The tuned engine against transformers' own forward pass and `generate`."""

import gc
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kenroute.errors import Cancelled, ModelError, TooLong
from kenroute.models import local
from kenroute.models.backend import Capture, Prompt
from kenroute.models.engine.decoding import TextSoFar
from kenroute.models.engine.reading import Tap, Text
from kenroute.models.engine.runner import Span
from kenroute.models.local import LocalBackend
from kenroute.models.runtime import kernels, weights
from kenroute.models.specs import LocalSpec
from kenroute.queries import Call, Message, Settings

BRANCHING = ["llama", "qwen", "gemma", "gpt2", "mistral", "phi", "granite"]
SYSTEM = Message("system", "Answer the question.")
QUESTIONS = ["Who?", "What is the capital of France?", "A long one. " * 70 + "Who wrote it?"]  # the last spans calls


def backend(folder, **spec):
    return LocalBackend(LocalSpec(hf=folder, **spec))


def prompt(text, max_tokens=12, settings=None, **fields):
    settings = Settings(max_tokens=max_tokens, **(settings or {}))
    return Prompt((SYSTEM, Message("user", text)), settings, fixed=(SYSTEM, Message("user", "#")), **fields)


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@pytest.mark.parametrize("family", [*BRANCHING, "hybrid"])
def test_a_batch_equals_generate_row_by_row(tiny, family):
    tier, model = backend(tiny(family)), stock(tiny(family))
    capture = Capture(logprobs=True, top_k=5, states=True, readers={dict: lambda trace: trace})
    prompts = [prompt(question, capture=capture) for question in QUESTIONS]
    answers = tier.generate(prompts)
    assert tier.engine.runner.can_branch == (family != "hybrid")
    for asked, answer in zip(prompts, answers, strict=True):
        ids = torch.tensor([tier.ids(asked)])
        expected = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=12,
            do_sample=False,
            output_logits=True,
            output_hidden_states=True,
            return_dict_in_generate=True,
        )
        assert list(answer.tokens) == expected.sequences[0, ids.shape[1] :].tolist()
        trace = answer.evidence[dict]
        np.testing.assert_allclose(trace.top_logits, torch.cat(expected.logits).topk(5).values, atol=5e-4)
        states = torch.stack([torch.stack([layer[0, -1] for layer in step]) for step in expected.hidden_states])
        np.testing.assert_allclose(trace.states[:, :-1], states, atol=2e-3, rtol=1e-3)
        assert (answer.cached_tokens > 0) == (family != "hybrid")


@pytest.mark.parametrize("family", BRANCHING)
def test_branches_share_one_call_and_are_blind_to_each_other(tiny, family, monkeypatch):
    engine, model = backend(tiny(family)).engine, stock(tiny(family))
    trunk = tuple(range(5, 35))
    texts = [Text(trunk, wants_logits=True)]
    texts += [Text(trunk[:25] + tail, branch=True, wants_logits=True) for tail in [(90, 91, 92), (93,) * 12]]
    calls, run = [], engine.runner.run
    monkeypatch.setattr(engine.runner, "run", lambda pieces: (calls.append(pieces), run(pieces)))
    (readouts,) = engine.run([engine.job(engine.read(texts), Call(), 0)])
    assert [[len(piece.tokens) for piece in pieces] for pieces in calls] == [[30, 3, 12]]
    for text, readout in zip(texts, readouts, strict=True):
        with torch.no_grad():
            np.testing.assert_allclose(readout.logits, model(torch.tensor([text.ids])).logits[0, -1], atol=5e-4)


def test_attention_weights_equal_eager_ones(tiny):
    engine, ids = backend(tiny("gemma")).engine, tuple(range(5, 25))
    tap = Tap(Span(12, 20, attention=lambda weights, start: weights))
    (readouts,) = engine.run([engine.job(engine.read([Text(ids, taps=[tap])]), Call(), 0)])
    with torch.no_grad():
        expected = torch.cat(stock(tiny("gemma"))(torch.tensor([ids]), output_attentions=True).attentions)
    np.testing.assert_allclose(readouts[0].tapped[0][0], expected[:, :, 12:], atol=1e-4)


def test_rereading_an_answer_gives_what_decoding_captured(tiny):
    tier, capture = backend(tiny()), Capture(logprobs=True, top_k=4, states=True, readers={dict: lambda trace: trace})
    asked = prompt(QUESTIONS[1], capture=capture)
    (first,) = tier.generate([asked])
    (again,) = tier.engine.run(
        [tier.engine.job(tier.engine.force(tier.ids(asked), None, first.tokens, capture), Call(), 0)]
    )
    np.testing.assert_allclose(again.logprobs, first.logprobs, atol=1e-4)
    np.testing.assert_allclose(again.evidence[dict].states, first.evidence[dict].states, atol=1e-3, rtol=1e-3)


def test_concurrent_callers_share_forward_calls_and_finished_rows_leave(tiny, monkeypatch):
    tier = backend(tiny())
    alone = [tier.generate([prompt(f"Question {n}?", 20 + 5 * n)])[0] for n in range(8)]
    sizes, run, scheduler = [], tier.engine.runner.run, tier.engine._scheduler

    def once_all_have_arrived(pieces):
        while not sizes and len(scheduler._active) + len(scheduler._waiting) < 8:
            threading.Event().wait(0.01)
        sizes.append(len(pieces))
        run(pieces)

    monkeypatch.setattr(tier.engine.runner, "run", once_all_have_arrived)
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda n: tier.generate([prompt(f"Question {n}?", 20 + 5 * n)])[0], range(8)))
    assert [a.tokens for a in together] == [a.tokens for a in alone]
    assert max(sizes) >= 7 and sizes[-1] == 1
    assert sum(sizes) == sum(len(answer.tokens) for answer in alone)


def test_cancelling_stops_that_row_alone_and_frees_its_cache(tiny):
    tier, call, seen = backend(tiny()), Call(), []

    def leave(text):
        seen.append(text)
        call.cancel.set()

    tier.generate([prompt("warm")])
    pool = tier.engine.runner._pool
    pool.shrink()
    before = pool._used.sum()
    gone, stayed = tier.generate([prompt("Who?", 500, call=call, on_text=leave), prompt("Who?")])
    assert isinstance(gone, Cancelled) and len(seen) == 1 and len(stayed.tokens) == 12
    gc.collect()
    pool.shrink()
    assert pool._used.sum() == before


def test_the_cache_pool_grows_for_a_long_prompt_and_shrinks_after(tiny):
    tier = backend(tiny(context=20_000))
    (short,) = tier.generate([prompt("Who?")])
    (long,) = tier.generate([prompt("#" * 15_000, 2)])
    assert long.usage.input_tokens > 15_000
    tier.generate([prompt("Who?")])
    assert tier.generate([prompt("Who?")])[0].tokens == short.tokens
    assert len(tier.engine.runner._pool._used) < 10_000


def test_sampling_is_seeded_per_row(tiny):
    tier, warm = backend(tiny()), {"temperature": 1.0, "top_p": 0.9}
    one, same, other = tier.generate([prompt("Who?", settings=warm, seed=seed) for seed in (1, 1, 2)])
    assert one.tokens == same.tokens == tier.generate([prompt("Who?", settings=warm, seed=1)])[0].tokens
    assert one.tokens != other.tokens
    greedy, narrow = tier.generate([prompt("Who?"), prompt("Who?", settings={"temperature": 1.0, "top_p": 0.0})])
    assert greedy.tokens == narrow.tokens


def test_a_stop_string_is_never_streamed_even_in_part():
    pieces = []
    text = TextSoFar(["END"], pieces.append)
    for so_far in ["ab", "abE", "abEx\ufffd", "abExé E", "abExé EN", "abExé ENDzz"]:
        text.update(so_far, last=False)
    assert pieces == ["ab", "Ex", "é "] and text.stopped and text.text == "abExé "


def test_a_prompt_past_the_context_is_refused_uncut(tiny):
    tier = backend(tiny(context=128))
    assert isinstance(tier.refusal(prompt("#" * 200)), TooLong)
    assert "reads 128 tokens" in str(tier.refusal(prompt("#" * 1_000_000)))
    assert tier._engine is None
    (answer,) = tier.generate([prompt("#" * 60, 10_000)])
    assert answer.finish_reason == "length" and answer.usage.input_tokens + answer.usage.output_tokens == 128


def test_a_model_without_a_lens_is_refused_by_name(tiny):
    with pytest.raises(ModelError, match=r"projected' \(opt\) is not supported"):
        backend(tiny("projected")).load()


def test_a_model_whose_logits_the_lens_misses_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("kenroute.models.engine.lens._finishes", lambda config: [lambda z: z])
    with pytest.raises(ModelError, match="does not reproduce its logits"):
        backend(tiny("gemma"), revision="unshared").load()


def test_missing_weights_are_never_made_up(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny(), tmp_path / "model"))
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v.clone() for k, v in tensors.items() if "1.mlp.up" not in k}, folder / "model.safetensors")
    with pytest.raises(ModelError, match="lacks 1 weights, such as model.layers.1.mlp.up_proj"):
        backend(str(folder)).load()


def test_a_cut_weight_file_is_named(tiny, tmp_path):
    file = Path(shutil.copytree(tiny(), tmp_path / "model")) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:20_000])
    with pytest.raises(ModelError, match="damaged or cut short"):
        backend(str(file.parent)).load()


def test_a_base_model_is_refused(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny(), tmp_path / "model"))
    (folder / "chat_template.jinja").unlink()
    assert "chat_template" not in json.loads((folder / "tokenizer_config.json").read_text())
    with pytest.raises(ModelError, match="no chat template"):
        backend(str(folder)).load()


def test_memory_is_checked_before_loading(tiny, monkeypatch):
    monkeypatch.setattr(weights, "free_memory", lambda device: 1000)
    monkeypatch.setattr(weights, "AutoModelForCausalLM", None)
    with pytest.raises(ModelError, match="GB is free; free memory, set `dtype: bfloat16`"):
        backend(tiny(), revision="unshared").load()


def test_eight_first_callers_cause_one_load(tiny, monkeypatch):
    loads, engine = [], local.Engine
    monkeypatch.setattr(local, "Engine", lambda *a, **k: loads.append(1) or engine(*a, **k))
    tier = backend(tiny(), revision="once")
    with ThreadPoolExecutor(8) as pool:
        assert len({answer.text for (answer,) in pool.map(lambda _: tier.generate([prompt("Who?")]), range(8))}) == 1
    assert loads == [1]


def test_a_cpu_gets_float32_from_a_bfloat16_checkpoint(tiny):
    tier = backend(tiny(), device="cpu")
    assert tier.engine.runner.model.dtype == torch.float32 and tier.identity().precision == "float32"


def test_bfloat16_runs_on_the_tuned_engine(tiny):
    tier = backend(tiny(), dtype="bfloat16")
    assert len(tier.generate([prompt("Who?")])[0].tokens) == 12 and tier.engine.runner.can_branch


needs_kernels = pytest.mark.skipif(not kernels.has_kernels(torch.nn.Linear(1, 1)), reason="FBGEMM needs x86")


@needs_kernels
def test_only_weights_that_float16_holds_are_stored_in_it():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8).bfloat16().float()).requires_grad_(False)
    x = torch.randn(3, 8)
    before = model(x)
    kernels.replace_linears(model, model[1], int8=False)
    assert [type(layer) for layer in model] == [torch.nn.Linear, kernels.HalfStoredLinear]
    np.testing.assert_allclose(model(x), before, atol=1e-6)


@needs_kernels
def test_int8_survives_outliers_and_ignores_the_batch():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(128, 64), torch.nn.Linear(64, 8)).requires_grad_(False)
    x = torch.randn(4, 128)
    x[:, 7] *= 40
    x[0] *= 1000
    exact = model[0](x)
    kernels.replace_linears(model, model[1], int8=True)
    assert isinstance(model[0], kernels.Int8Linear)
    assert ((model[0](x) - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.03
    np.testing.assert_allclose(model[0](x[1:2]), model[0](x)[1:2], atol=1e-5)


@needs_kernels
def test_an_int8_model_stays_near_float32(tiny):
    asked = prompt(QUESTIONS[1], 1, capture=Capture(top_k=3, readers={dict: lambda trace: trace.top_logits}))
    exact, rough = (backend(tiny(), **k).generate([asked])[0].evidence[dict] for k in ({}, {"quantize": "int8"}))
    assert 0 < np.abs(exact - rough).max() < 0.5
