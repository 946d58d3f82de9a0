"""The tuned engine against transformers' own forward pass and `generate`."""

import asyncio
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

from kenroute.calls import Call
from kenroute.concurrency import blocking
from kenroute.errors import BudgetError, Cancelled, ModelError, TooLong
from kenroute.messages.queries import Message, Settings
from kenroute.models.backend import Capture, Prompt
from kenroute.models.chat.reply import StopText
from kenroute.models.engine import scheduler
from kenroute.models.engine.reading import Text
from kenroute.models.engine.runner import Span
from kenroute.models.torch import backend as local
from kenroute.models.torch import half, weights
from kenroute.models.torch.backend import LocalBackend
from kenroute.models.torch.spec import LocalSpec
from kenroute.records import Usage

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
    texts += [Text(trunk[:25] + tail, texts[0], wants_logits=True) for tail in [(90, 91, 92), (93,) * 12]]
    calls, run = [], engine.runner.run
    monkeypatch.setattr(engine.runner, "run", lambda chunks: (calls.append(chunks), run(chunks)))
    engine.run([engine.reading(texts, Call(), list)])
    assert [[len(chunk.tokens) for chunk in chunks] for chunks in calls] == [[30, 3, 12]]
    for text in texts:
        with torch.no_grad():
            np.testing.assert_allclose(text.logits, model(torch.tensor([text.ids])).logits[0, -1], atol=5e-4)


def test_attention_weights_equal_eager_ones(tiny):
    engine, ids = backend(tiny("gemma")).engine, tuple(range(5, 25))
    span = Span(12, 20, reads="attention")
    engine.run([engine.reading([Text(ids, spans=[span])], Call(), list)])
    with torch.no_grad():
        expected = torch.cat(stock(tiny("gemma"))(torch.tensor([ids]), output_attentions=True).attentions)
    np.testing.assert_allclose(span.value.swapaxes(0, 1), expected[:, :, 12:], atol=1e-4)


def test_rereading_an_answer_gives_what_decoding_captured(tiny):
    tier, capture = backend(tiny()), Capture(logprobs=True, top_k=4, states=True, readers={dict: lambda trace: trace})
    asked = prompt(QUESTIONS[1], capture=capture)
    (first,) = tier.generate([asked])
    (again,) = tier.engine.run([tier.engine.force(tier.ids(asked), None, first.tokens, capture, Call())])
    np.testing.assert_allclose(again.logprobs, first.logprobs, atol=1e-4)
    np.testing.assert_allclose(again.evidence[dict].states, first.evidence[dict].states, atol=1e-3, rtol=1e-3)


def forward_calls(tier, monkeypatch):
    """Fills with each forward call's chunks, as (first position, tokens)."""
    calls, run = [], tier.engine.runner.run

    def noted(chunks):
        calls.append([(chunk.start, tuple(chunk.tokens)) for chunk in chunks])
        run(chunks)

    monkeypatch.setattr(tier.engine.runner, "run", noted)
    return calls


def tensor_bytes():
    gc.collect()
    return sum(thing.nbytes for thing in gc.get_objects() if type(thing) is torch.Tensor)


def test_rows_share_forward_calls_on_no_thread_of_their_own_and_finished_rows_leave(tiny, monkeypatch):
    tier, threads = backend(tiny()), []
    prompts = [
        prompt(f"Question {n}?", 20 + 5 * n, on_text=lambda _: threads.append(threading.active_count()))
        for n in range(8)
    ]
    alone = [tier.generate([one])[0] for one in prompts]
    most_threads, calls = max(threads), forward_calls(tier, monkeypatch)
    assert [a.tokens for a in tier.generate(prompts)] == [a.tokens for a in alone]
    assert len(calls[0]) == 8 and len(calls[-1]) == 1
    assert sum(map(len, calls)) == sum(len(answer.tokens) for answer in alone)
    assert max(threads) == most_threads


def test_rows_start_in_the_order_of_arrival(tiny, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_JOBS", 1)
    started, tier = {}, backend(tiny())
    tier.generate([prompt("#")])  # rows join the queue once their fixed prompt has been read
    tier.generate([prompt("#" * (9 - n), on_text=lambda _, n=n: started.setdefault(n)) for n in range(6)])
    assert list(started) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("family", ["llama", "hybrid"])
@pytest.mark.parametrize("go_on", [True, False])
def test_a_watcher_sees_the_start_and_may_use_the_engine(tiny, monkeypatch, family, go_on):
    monkeypatch.setattr(scheduler, "MAX_JOBS", 1)
    tier, seen = backend(tiny(family)), []
    capture = Capture(logprobs=True, states=True, readers={dict: lambda trace: trace.states})
    (whole,) = tier.generate([prompt("Who?", capture=capture)])

    async def watch(partial):
        seen.append(partial)
        await tier.answer(prompt("Is it right?"))
        return go_on

    (answer,) = tier.generate([prompt("Who?", capture=capture, watch=watch, watch_after=5)])
    assert [partial.tokens for partial in seen] == [whole.tokens[:5]]
    np.testing.assert_allclose(seen[0].logprobs, whole.logprobs[:5], atol=1e-5)
    np.testing.assert_allclose(seen[0].evidence[dict], whole.evidence[dict][:5], atol=1e-4)
    assert (answer.tokens, answer.finish_reason) == ((whole.tokens, "length") if go_on else (seen[0].tokens, "stopped"))
    assert (dict in answer.evidence) != go_on  # no states are kept once the check has passed
    tier.generate([prompt("Who?", 5, watch=watch, watch_after=5)])
    assert len(seen) == 1  # an answer that has ended is not watched


def test_a_refused_reservation_decodes_nothing(tiny, monkeypatch):
    tier, asked = backend(tiny()), []

    async def refuse(worst):
        asked.append(worst)
        raise BudgetError("over the cap")

    calls = forward_calls(tier, monkeypatch)
    assert isinstance(tier.generate([prompt("Who?", reserve=refuse)])[0], BudgetError)
    assert asked == [Usage(len(tier.ids(prompt("Who?"))), 12)] and calls == []


def test_cancelling_stops_that_row_alone(tiny, monkeypatch):
    tier, call, seen = backend(tiny()), Call(), []

    def leave(text):
        seen.append(text)
        call.cancel.set()

    gone, stayed = tier.generate([prompt("Who?", 500, call=call, on_text=leave), prompt("Who?")])
    assert isinstance(gone, Cancelled) and len(seen) == 1 and len(stayed.tokens) == 12

    async def abandon():
        task = asyncio.create_task(tier.answer(prompt("Who?", 1500)))
        await tier.answer(prompt("Who?"))
        task.cancel()
        await asyncio.wait([task])

    blocking(abandon())
    calls = forward_calls(tier, monkeypatch)
    tier.generate([prompt("Who?")])
    assert len(calls[-1]) == 1


def test_a_long_prompt_gives_its_memory_back_even_if_cancelled(tiny):
    tier, call = backend(tiny(context=20_000)), Call()
    (short,) = tier.generate([prompt("Who?")])
    before, during = tensor_bytes(), []

    def leave(_):
        during.append(tensor_bytes())
        call.cancel.set()

    assert isinstance(tier.generate([prompt("#" * 10_000, call=call, on_text=leave)])[0], Cancelled)
    gc.collect()
    for _ in range(2):
        assert tier.generate([prompt("Who?")])[0].tokens == short.tokens
    assert tensor_bytes() <= before < during[0]


def test_streamed_text_is_the_whole_decoding(tiny):
    tier = backend(tiny())
    for seed in range(8):
        streamed = []
        (answer,) = tier.generate([prompt("Who?", 40, {"temperature": 2.0}, seed=seed, on_text=streamed.append)])
        assert "".join(streamed) == answer.text == tier.chat.decode(answer.tokens).removeprefix(" ")


def test_sampling_is_seeded_per_row(tiny):
    tier, warm = backend(tiny()), {"temperature": 1.0, "top_p": 0.9}
    one, same, other = tier.generate([prompt("Who?", settings=warm, seed=seed) for seed in (1, 1, 2)])
    assert one.tokens == same.tokens == tier.generate([prompt("Who?", settings=warm, seed=1)])[0].tokens
    assert one.tokens != other.tokens
    greedy, narrow = tier.generate([prompt("Who?"), prompt("Who?", settings={"temperature": 1.0, "top_p": 0.0})])
    assert greedy.tokens == narrow.tokens


def test_a_stop_string_is_never_streamed_even_in_part():
    streamed = []
    text = StopText(["END"], streamed.append)
    for more in ["ab", "E", "x", "é E", "N", "Dzz"]:
        text.add(more)
    assert streamed == ["ab", "Ex", "é "] and text.stopped and text.text == "abExé "


def test_a_prompt_past_the_context_is_refused_uncut(tiny, monkeypatch):
    tier = backend(tiny(context=128))
    with monkeypatch.context() as patch:
        patch.setattr(local, "load_weights", None)
        assert isinstance(tier.refusal(prompt("#" * 200)), TooLong)
        assert "reads 128 tokens" in str(tier.refusal(prompt("#" * 1_000_000)))
    (answer,) = tier.generate([prompt("#" * 60, 10_000)])
    assert answer.finish_reason == "length" and answer.usage.input_tokens + answer.usage.output_tokens == 128


def test_a_model_without_a_lens_is_refused_by_name(tiny):
    with pytest.raises(ModelError, match=r"projected' \(opt\) is not supported"):
        backend(tiny("projected")).load()


def test_a_model_whose_logits_the_lens_misses_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("kenroute.models.torch.lens.fitted_finish", lambda *_: lambda z: z)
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
    with pytest.raises(ModelError, match="GB is free; free memory, set `quantize: int8`"):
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


@pytest.mark.skipif(not half.has_kernel(), reason="FBGEMM needs x86")
def test_only_weights_that_float16_holds_are_stored_in_it():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8).bfloat16().float()).requires_grad_(False)
    x = torch.randn(3, 8)
    before = model(x)
    half.store_halves(model)
    assert [type(layer) for layer in model] == [torch.nn.Linear, half.HalfStoredLinear]
    np.testing.assert_allclose(model(x), before, atol=1e-6)
