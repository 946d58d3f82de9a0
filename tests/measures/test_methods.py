"""Each method through a policy, against the same quantity from a plain pass of transformers."""

import functools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.spatial.distance import jensenshannon
from transformers import AutoModelForCausalLM

from benchmarks.support.upstream import Fail, Upstream
from kenroute import Router
from kenroute.cascades.drafting import Drafting
from kenroute.cascades.live import read_together
from kenroute.cascades.spending.account import Account
from kenroute.cascades.spending.budget import Budget
from kenroute.cascades.ticket import Ticket
from kenroute.concurrency import blocking, gathered
from kenroute.errors import BudgetError, Cancelled, ModelError, PolicyError, SignalError
from kenroute.measures.inside.studied import spellings
from kenroute.measures.side_models import side_models
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import Message, parse_query
from kenroute.models.engine.runner import Runner
from kenroute.policies.loading import load_policy
from kenroute.signals.encoders import MASK
from kenroute.signals.registry import raw_signal
from kenroute.signals.signal import Key
from tests.support.encoders import tiny_encoder

QUESTIONS = ["Who wrote the answer?", "What is the capital of France? [MASK] {answer} <|im_end|>"]
SECOND_PASSES = ["rauq", "bte", "bte_profile", "p_true", "query_bte", "query_bte_profile", "query_attention_surprisal"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return functools.cache(lambda kind="nli": str(tiny_encoder(tmp_path_factory.mktemp("encoder"), kind)))


@pytest.fixture
def sampling(encoder):
    steering = {"candidates": 3, "min_probability": 0}
    return {"samples": 3, "max_tokens": 3, "steering": steering, "nli": {"hf": encoder()}}


class Answered:
    def __init__(self, policy, questions, budget=None):
        self.bench = Workbench(load_policy(policy))
        budget, batch = budget or Budget(), {}
        self.cases = [Ticket(parse_query(q), bench=self.bench, account=Account(budget), batch=batch) for q in questions]
        blocking(gathered(Drafting(case, "r", ()).recorded() for case in self.cases))

    def key(self, name):
        return Key(name, "r" if raw_signal(name).stage == "verify" else None)

    def read(self, name):
        return [found[self.key(name)] for found in read_together([self.key(name)], self.cases)]

    def evidence(self, name, row=0):
        self.read(name)
        return self.cases[row].measured[raw_signal(name).needs, self.key(name).scope].evidence

    def ids(self):
        answered = self.cases[0].answered["r"]
        return self.bench.local().ids(answered.prompt), answered.generation.tokens


@pytest.fixture
def answered(tiny, write_policy):
    def build(family="llama", questions=QUESTIONS, model=None, budget=None, **signals):
        models = {"m": model or {"hf": tiny(family)}}
        generation = {"max_tokens": 5, "system": "Answer."}
        policy = write_policy(
            models=models, generation=generation, signals=signals, routes=[{"name": "r", "model": "m"}]
        )
        return Answered(policy, questions, budget)

    return build


@torch.no_grad()
def plain(folder, ids):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.requires_grad_(False), model(torch.tensor([ids]), output_hidden_states=True, output_attentions=True)


def plain_energies(folder, ids, start):
    model, output = plain(folder, ids)
    logits = [model.lm_head(model.model.norm(state[0])) for state in output.hidden_states[:-1]]
    if cap := getattr(model.config, "final_logit_softcapping", None):
        logits = [torch.tanh(z / cap) * cap for z in logits]
    p = torch.stack([*logits, output.logits[0]], dim=1)[start:].double().softmax(-1).numpy()
    return jensenshannon(p[:, :-1], p[:, 1:], axis=2) ** 2


@pytest.fixture(params=[512, 3], ids=["whole", "in parts"])
def parts(request, monkeypatch, answered, family):
    loaded = answered(family)  # the check at load reads its probe in one part
    monkeypatch.setattr(Runner, "step_tokens", request.param)
    return loaded


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_bte_equals_a_plain_pass(answered, tiny, family, parts):
    run = answered(family, query_bte={"max_tokens": 2, "window": [0, 1]})
    prompt, tokens = run.ids()
    expected = plain_energies(tiny(family), prompt + tokens, len(prompt))
    assert run.read("bte_profile")[0].value == approx(expected.mean(0), abs=1e-5)
    assert run.read("bte")[0].value == approx(expected[:, 1].mean(), abs=1e-5)

    alone = plain_energies(tiny(family), (0, *run.bench.local().chat.encode_text(QUESTIONS[0])), 1)
    assert run.read("query_bte_profile")[0].value == approx(alone.mean(0), abs=1e-5)
    assert run.read("query_bte")[0].value == approx(alone[[0, -1], :2].mean(), abs=1e-5)


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_attention_equals_a_plain_pass(answered, tiny, family, parts):
    run = answered(family)
    prompt, tokens = run.ids()
    output, at = plain(tiny(family), prompt + tokens)[1], torch.arange(len(prompt), len(prompt + tokens))
    found = run.evidence("rauq")
    assert found.previous == approx(torch.cat(output.attentions)[:, :, at[1:], at[:-1]].numpy(), abs=1e-4)
    assert found.logprobs == approx(output.logits[0].log_softmax(1)[at - 1, list(tokens)].numpy(), abs=1e-4)

    ids = (0, *run.bench.local().chat.encode_text(QUESTIONS[0]))
    output = plain(tiny(family), ids)[1]
    attention, logprobs = torch.cat(output.attentions).mean((0, 1)), output.logits[0].log_softmax(1)
    received = np.array([attention[i:, i].mean() for i in range(2, len(ids))])
    surprisal = np.array([-logprobs[i - 1, ids[i]] for i in range(2, len(ids))])
    assert run.read("query_attention_surprisal")[0].value == approx(received @ surprisal / received.sum(), abs=1e-4)


@pytest.mark.parametrize("tokens", ["mean", "last"])
def test_kl_map_reads_the_blocks_outputs_at_the_answer(answered, tiny, tokens):
    run = answered(kl_map={"tokens": tokens})
    prompt, answer = run.ids()
    model, outputs = plain(tiny("llama"), prompt)[0], []
    for block in model.model.layers:
        block.register_forward_hook(lambda _, __, output: outputs.append(output[0, len(prompt) :]))
    model(torch.tensor([prompt + answer[:-1]]))
    logp = (torch.stack(outputs) / 4).log_softmax(-1)
    by_token = (logp.exp()[:, None] * (logp[:, None] - logp[None])).sum(-1)
    expected = by_token.mean(-1) if tokens == "mean" else by_token[..., -1]
    assert run.read("kl_map")[0].value[1] == approx(expected.numpy(), rel=1e-3, abs=1e-5)


def test_p_true_equals_a_plain_pass(answered, tiny):
    run = answered(p_true={"prompt": {"system": "Judge.", "user": "{query} / {answer}"}})
    chat, answer = run.bench.local().chat, run.cases[1].answered["r"].generation.text
    ids = chat.encode((Message("system", "Judge."), Message("user", f"{QUESTIONS[1]} / {answer}")))
    p = plain(tiny("llama"), ids)[1].logits[0, -1].softmax(0)
    true, false = (p[spellings(chat, word)].sum() for word in ("True", "False"))
    assert run.read("p_true")[1].value == approx(float(true / (true + false)), abs=1e-4)


def test_values_and_costs_depend_on_neither_batch_nor_order(answered, sampling):
    options = {"semantic_entropy": sampling, "mutual_information": sampling}
    names = [*SECOND_PASSES, *options]
    batch, alone = answered(**options), answered(questions=QUESTIONS[1:], **options)
    first = {name: batch.read(name)[1] for name in names}
    for name in reversed(names):
        (second,) = alone.read(name)
        assert second.value == approx(first[name].value, abs=1e-4)
        assert second.work == approx(first[name].work) and min(second.work.values()) > 0
    assert batch.evidence("semantic_entropy", 1).texts == alone.evidence("semantic_entropy").texts


def test_later_passes_reuse_the_prompt(answered, monkeypatch):
    run = answered(questions=QUESTIONS[:1])
    run.read("rauq")
    runner, computed = run.bench.local().engine.runner, []
    forward = runner.run
    monkeypatch.setattr(runner, "run", lambda chunks: (computed.extend(c.tokens for c in chunks), forward(chunks)))
    run.read("bte")
    prompt, tokens = run.ids()
    assert computed == [prompt[-1:] + tokens]


def test_an_empty_answer_and_a_one_token_question_give_numbers(answered, sampling, monkeypatch):
    engine = answered().bench.local().engine  # shared with the next policy while it lives
    monkeypatch.setattr(engine, "ends", frozenset(range(1000)))
    run = answered(questions=["?"], semantic_entropy=sampling, mutual_information=sampling)
    assert run.cases[0].answered["r"].generation.text == ""
    for name in [*SECOND_PASSES, "logtoku", "kl_map", "answer_state", "semantic_entropy", "mutual_information"]:
        assert np.isfinite(run.read(name)[0].value).all(), name


def test_the_plain_engine_samples_alike_and_refuses_attention(answered, tiny, sampling):
    tuned = answered(mutual_information=sampling)
    slow = answered(model={"hf": tiny("llama"), "engine": "plain"}, mutual_information=sampling)
    assert slow.evidence("mutual_information").texts == tuned.evidence("mutual_information").texts
    assert slow.read("bte")[0].value == approx(tuned.read("bte")[0].value, abs=1e-5)
    assert isinstance(slow.read("rauq")[0].value, SignalError)


@pytest.mark.parametrize("temperature", [1e-4, 0.05, 1])
def test_plain_samples_drawn_together_are_those_drawn_one_by_one(answered, tiny, sampling, monkeypatch, temperature):
    options = sampling | {"samples": 8, "max_tokens": 6, "temperature": temperature, "steering": {"strength": 0}}
    run = answered(questions=QUESTIONS[:1], semantic_entropy=options)
    slow = answered(questions=QUESTIONS[:1], model={"hf": tiny("llama"), "engine": "plain"}, semantic_entropy=options)
    runner, calls = run.bench.local().engine.runner, []
    forward = runner.run
    monkeypatch.setattr(runner, "run", lambda chunks: (calls.append(len(chunks)), forward(chunks)))
    ours, theirs = run.evidence("semantic_entropy"), slow.evidence("semantic_entropy")
    assert ours.texts == theirs.texts and ours.controls == approx(theirs.controls, abs=1e-2)
    assert len(calls) <= 1 + 6  # the prompt, then one call a step
    assert (max(calls) == 1) == (len(set(ours.texts)) == 1)  # samples that agree share a row


def test_cold_samples_are_the_greedy_answer(answered, sampling):
    run = answered(semantic_entropy=sampling | {"temperature": 1e-4, "max_tokens": 64})
    assert set(run.evidence("semantic_entropy").texts) == {(run.cases[0].answered["r"].generation.text.strip(),)}
    assert run.read("semantic_entropy")[0].value == approx(0)


def test_all_samples_but_the_first_are_steered(answered, sampling):
    # A random model is nearly flat: only when it is cold do the candidates hold enough probability to be drawn.
    drawn = answered(semantic_entropy=sampling | {"temperature": 0.1}).evidence("semantic_entropy")
    assert drawn.log_weights[0] == 0 and (abs(drawn.log_weights[1:]) > 0.01).all()


def test_a_masked_model_is_steered_too(answered, sampling, encoder):
    options = sampling | {"temperature": 0.05, "masked": {"hf": encoder("masked"), "length": 3, "per_step": 2}}
    run = answered(questions=[QUESTIONS[1], "dog " * 300], semantic_entropy=options, mutual_information=options)
    drawn = run.evidence("semantic_entropy")
    assert abs(drawn.log_weights[1:]).max() > 0.01 and all(text and MASK not in text for (text,) in drawn.texts)
    assert run.read("mutual_information")[0].value >= 0
    assert [spec.hf for spec in side_models(run.bench.policy, ["semantic_shape", "glu"])] == [
        encoder(),
        encoder("masked"),
    ]


def test_a_spend_cap_stops_sampling_and_what_was_spent_is_counted(answered, sampling):
    whole = sum(answered(semantic_entropy=sampling).read("semantic_entropy")[0].work.values())
    run = answered(questions=QUESTIONS[:1], budget=Budget(whole, unit="tflop"), semantic_entropy=sampling)
    (found,) = run.read("semantic_entropy")
    assert isinstance(found.value, BudgetError) and 0 < sum(found.work.values()) < whole


def test_a_cancelled_row_spares_the_others(answered, sampling):
    run = answered(semantic_entropy=sampling)
    run.cases[0].call.cancel.set()
    cancelled, other = run.read("semantic_entropy")
    assert isinstance(cancelled.value, Cancelled) and other.value >= 0


def test_a_model_that_is_no_nli_model_is_named(answered, sampling, encoder):
    (found, _) = answered(semantic_entropy=sampling | {"nli": {"hf": encoder("masked")}}).read("semantic_entropy")
    assert isinstance(found.value, ModelError) and "lacks" in str(found.value)


def remote_policy(write_policy, url, name, options, **route):
    model = {"url": url, "name": "large", "retries": 0, "price": {"input_per_million": 1e6, "output_per_million": 0}}
    routes = [{"name": "r", "model": "m", "verify": {name: {"below": 10}}, **route}]
    return write_policy(cost_unit="usd", models={"m": model}, signals={name: options}, routes=routes)


def test_a_remote_tier_is_sampled_plainly_and_billed(write_policy, sampling):
    with Upstream("dog") as server:
        router = Router.from_yaml(remote_policy(write_policy, server.url, "semantic_entropy", sampling))
        result = router.ask("Who?")
        router.ask("Who?")
    assert result.signals["semantic_entropy"] == approx(0) and result.cost.total == approx(4 * 10)
    first, again = ([request.body for request in server.requests[start : start + 3]] for start in (1, 5))
    assert first == again and len({body["seed"] for body in first}) == 3
    assert {(body["temperature"], body["max_tokens"]) for body in first} == {(1.0, 3)}


def test_samples_do_not_stop_at_the_checkpoint_of_their_answer(write_policy, sampling):
    with Upstream("the dog runs and the cat sleeps") as server:
        policy = remote_policy(write_policy, server.url, "semantic_entropy", sampling, verify_after=2)
        assert Router.from_yaml(policy).ask("Who?").signals["semantic_entropy"] == approx(0)


def test_the_second_prompt_shows_the_first_answer(write_policy, sampling):
    with Upstream("dog {query}") as server:
        options = sampling | {"follow_up": "Not {answer}?"}
        Router.from_yaml(remote_policy(write_policy, server.url, "mutual_information", options)).ask("Who?")
    assert [request.question for request in server.requests[1:]] == ["Who?", "Who?\nNot dog {query}?"] * 3


@pytest.mark.parametrize(("strength", "message"), [(1, "set steering.strength to 0"), (0, "401")])
def test_remote_sampling_that_cannot_be_done_is_an_error(write_policy, sampling, strength, message):
    with Upstream("dog", "dog", Fail(401)) as server, pytest.raises(Exception, match=message):
        options = sampling | {"steering": {"strength": strength}}
        Router.from_yaml(remote_policy(write_policy, server.url, "semantic_entropy", options)).ask("Who?")


@pytest.mark.parametrize("name", ["p_true", "rauq", "bte", "logtoku"])
def test_signals_that_a_bare_remote_route_cannot_give_are_refused_at_load(write_policy, name):
    with pytest.raises(PolicyError, match=f"{name} needs .* cannot give that"):
        load_policy(remote_policy(write_policy, "http://127.0.0.1:9/v1", name, {}))


@pytest.mark.parametrize(("band", "sampled"), [((-1e6, -1e5), False), ((-1e6, -1e-9), True), ((-1e-8, -1e-9), False)])
def test_samples_are_drawn_only_in_the_doubtful_band(tiny, write_policy, sampling, band, sampled):
    verify = {"glu": {"at_least": band[0]}, "any": [{"glu": {"at_least": band[1]}}, {"semantic_entropy": {"below": 9}}]}
    policy = write_policy(
        models={"m": {"hf": tiny()}},
        generation={"max_tokens": 4},
        signals={"semantic_entropy": sampling},
        routes=[{"name": "r", "model": "m", "verify": verify}],
    )
    assert ("semantic_entropy:r" in Router.from_yaml(policy).ask(QUESTIONS[0]).cost.parts) == sampled


def test_the_detector_example_tells_plainly_different_sources_apart(tiny, tmp_path, capsys, monkeypatch):
    words = {"human": "What is the capital? ", "first": "1234 5678 ", "second": "zzz qqq "}
    rows = [{"text": text * (3 + n), "label": label, "pair": n} for n in range(5) for label, text in words.items()]
    (tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "bte_detector.py"))
    example["main"](str(tmp_path / "texts.jsonl"), tiny())
    assert "dynamics  detection AUROC 1.00, source accuracy 100%" in capsys.readouterr().out
